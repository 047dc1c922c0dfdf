{{/* The name of one part. Where Kubernetes would refuse it, it is changed, and a hash keeps it unique. */}}
{{- define "toolfleet.name" -}}
{{- $wanted := printf "%s-%s" .root.Release.Name .part -}}
{{- $name := regexReplaceAll "[^a-z0-9]+" (lower $wanted) "-" | trunc 46 | trimSuffix "-" -}}
{{- if eq $name $wanted }}{{ $name }}{{ else }}{{ $name }}-{{ sha256sum $wanted | trunc 6 }}{{ end -}}
{{- end }}

{{- define "toolfleet.selector" -}}
app.kubernetes.io/name: toolfleet
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ include "toolfleet.name" . | quote }}
{{- end }}

{{- define "toolfleet.metadata" -}}
name: {{ include "toolfleet.name" . }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "toolfleet.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{/* What every pod's spec has. It meets the "restricted" Pod Security Standard. */}}
{{- define "toolfleet.pod" -}}
automountServiceAccountToken: false
# A Service's variables, such as FLOWER_PORT=tcp://..., would be read as settings.
enableServiceLinks: false
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
volumes: {{ prepend .Values.volumes (dict "name" "tmp" "emptyDir" dict) | toJson }}
{{- end }}

{{- define "toolfleet.container" -}}
image: {{ quote .Values.image }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
command: [toolfleet]
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts: {{ prepend .Values.volumeMounts (dict "name" "tmp" "mountPath" "/tmp") | toJson }}
{{- with .Values.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
{{- end }}

{{/* A container's variables: `plain` values, `secrets` by their key in secret.keys, then the user's, which win. */}}
{{- define "toolfleet.env" -}}
{{- $values := .root.Values -}}
{{- $env := dict -}}
{{- range $name, $value := merge (dict "TOOLFLEET_APP" $values.app "TOOLFLEET_LOG_FORMAT" "json") (.plain | default dict) -}}
  {{- $_ := set $env $name (dict "name" $name "value" (toString $value)) -}}
{{- end -}}
{{- $variables := dict "brokerUrl" "TOOLFLEET_BROKER_URL" "databaseUrl" "TOOLFLEET_DATABASE_URL" "redisUrl" "TOOLFLEET_REDIS_URL" "sentryDsn" "TOOLFLEET_SENTRY_DSN" "flowerLogin" "FLOWER_BASIC_AUTH" "encryptionKeys" "TOOLFLEET_ENCRYPTION_KEYS" "oidcClientSecret" "TOOLFLEET_OIDC_CLIENT_SECRET" -}}
{{- range .secrets -}}
  {{- $reference := dict "name" $values.secret.name "key" (get $values.secret.keys .) "optional" (has . (list "redisUrl" "sentryDsn" "encryptionKeys" "oidcClientSecret")) -}}
  {{- $_ := set $env (get $variables .) (dict "name" (get $variables .) "valueFrom" (dict "secretKeyRef" $reference)) -}}
{{- end -}}
{{- range $values.env }}{{ $_ := unset $env .name }}{{ end -}}
env:
{{- range $env }}
  - {{ toJson . }}
{{- end }}
{{- range $values.env }}
  - {{ toJson . }}
{{- end }}
{{- end }}

{{/* Each queue's grace period, as JSON: the drain, and time to close connections to servers that do not answer. */}}
{{- define "toolfleet.podGrace" -}}
{{- $seconds := dict -}}
{{- range $queue, $own := .Values.queues -}}
  {{- $_ := set $seconds $queue (add (dig "graceSeconds" $.Values.worker.graceSeconds ($own | default dict)) 30) -}}
{{- end -}}
{{- toJson $seconds -}}
{{- end }}

{{- define "toolfleet.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "toolfleet.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "toolfleet.selector" . | nindent 6 }}
{{- end }}

{{- define "toolfleet.service" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "toolfleet.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "toolfleet.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .port }}, targetPort: http}
{{- end }}
