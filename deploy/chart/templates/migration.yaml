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
          {{- include "toolfleet.env" (dict "root" . "secrets" (list "databaseUrl")) | nindent 10 }}
          resources: {{ toJson .Values.worker.resources }}
{{- end }}
