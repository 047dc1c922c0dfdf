{{- if .Values.serve.enabled }}
{{- $this := dict "root" . "part" "serve" "port" .Values.serve.port }}
{{- $oidc := dict }}
{{- range $name, $value := .Values.serve.oidc }}
  {{- $_ := set $oidc (print "TOOLFLEET_OIDC_" (upper (snakecase $name))) (ternary $value (toJson $value) (kindIs "string" $value)) }}
{{- end }}
{{- $secrets := concat (list "brokerUrl" "databaseUrl" "encryptionKeys") (ternary list (list "oidcClientSecret") (empty $oidc)) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "toolfleet.metadata" $this | nindent 2 }}
spec:
  replicas: {{ int .Values.serve.replicas }}
  selector:
    matchLabels:
      {{- include "toolfleet.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolfleet.selector" $this | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "toolfleet.pod" . | nindent 6 }}
      containers:
        - name: serve
          {{- include "toolfleet.container" . | nindent 10 }}
          args: [serve, --host, 0.0.0.0, --port, "{{ int .Values.serve.port }}"]
          {{- include "toolfleet.env" (dict "root" . "plain" $oidc "secrets" $secrets) | nindent 10 }}
          ports:
            - {name: http, containerPort: {{ int .Values.serve.port }}}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          resources: {{ toJson .Values.serve.resources }}
---
{{ include "toolfleet.service" $this }}
---
{{ include "toolfleet.budget" $this }}
{{- end }}
