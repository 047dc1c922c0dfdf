{{- if .Values.flower.enabled }}
{{- $this := dict "root" . "part" "flower" "port" .Values.flower.port }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "toolfleet.metadata" $this | nindent 2 }}
spec:
  replicas: 1  # Flower keeps its state in memory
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
        - name: flower
          {{- include "toolfleet.container" . | nindent 10 }}
          args: [flower, --address, 0.0.0.0, --port, "{{ int .Values.flower.port }}"]
          {{- include "toolfleet.env" (dict "root" . "secrets" (list "brokerUrl" "flowerLogin")) | nindent 10 }}
          ports:
            - {name: http, containerPort: {{ int .Values.flower.port }}}
          startupProbe:
            httpGet: {path: /healthcheck, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 5
          resources: {{ toJson .Values.flower.resources }}
---
{{ include "toolfleet.service" $this }}
{{- end }}
