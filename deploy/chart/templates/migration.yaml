{{- if .Values.migration.enabled }}
{{- $this := dict "root" . "part" "migrate" }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "toolfleet.metadata" $this | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        {{- include "toolfleet.selector" $this | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "toolfleet.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: migrate
          {{- include "toolfleet.container" . | nindent 10 }}
          args: [migrate]
          {{- /* With this, it fails if a tool could outlast its pod's grace period. */}}
          {{- $plain := dict "TOOLFLEET_KILL_AFTER_SECONDS" (include "toolfleet.podGrace" .) }}
          {{- include "toolfleet.env" (dict "root" . "plain" $plain "secrets" (list "databaseUrl")) | nindent 10 }}
          resources: {{ toJson .Values.worker.resources }}
{{- end }}
