{{- $standing := 0 }}
{{- range $queue, $own := .Values.queues }}
{{- $worker := deepCopy $.Values.worker }}
{{- range $key, $value := $own }}{{ $_ := set $worker $key $value }}{{ end }}
{{- $standing = add $standing $worker.minReplicas }}
{{- $this := dict "root" $ "part" (printf "worker-%s" $queue) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "toolfleet.metadata" $this | nindent 2 }}
spec:
  {{- if not $.Values.autoscaling.enabled }}
  replicas: {{ int $worker.minReplicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "toolfleet.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolfleet.selector" $this | nindent 8 }}
      annotations: {{ merge (deepCopy $.Values.podAnnotations) (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString (int $worker.port))) | toJson }}
    spec:
      {{- include "toolfleet.pod" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ get (include "toolfleet.podGrace" $ | fromJson) $queue | int }}
      nodeSelector: {{ toJson $worker.nodeSelector }}
      tolerations: {{ toJson $worker.tolerations }}
      affinity: {{ toJson $worker.affinity }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "toolfleet.selector" $this | nindent 14 }}
      containers:
        - name: worker
          {{- include "toolfleet.container" $ | nindent 10 }}
          args: [worker, --queue, {{ quote $queue }}, --concurrency, "{{ int $worker.concurrency }}", --http-port, "{{ int $worker.port }}"]
          {{- $plain := dict "TOOLFLEET_HTTP_HOST" "0.0.0.0" "TOOLFLEET_KILL_AFTER_SECONDS" (include "toolfleet.podGrace" $) "TOOLFLEET_TASK_EVENTS" (toString $.Values.flower.enabled) }}
          {{- include "toolfleet.env" (dict "root" $ "plain" $plain "secrets" (list "brokerUrl" "databaseUrl" "redisUrl" "sentryDsn" "encryptionKeys")) | nindent 10 }}
          ports:
            - {name: http, containerPort: {{ int $worker.port }}}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $worker.resources }}
---
{{ include "toolfleet.budget" $this }}
{{- if $.Values.autoscaling.enabled }}
{{- if gt (int $worker.minReplicas) (int $worker.maxReplicas) }}
{{- fail (printf "The queue %s has minReplicas above maxReplicas." $queue) }}
{{- end }}
{{- $scaling := $.Values.autoscaling }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "toolfleet.metadata" $this | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "toolfleet.name" $this }}
  minReplicaCount: {{ int $worker.minReplicas }}
  maxReplicaCount: {{ int $worker.maxReplicas }}
  pollingInterval: {{ int $scaling.pollingSeconds }}
  cooldownPeriod: {{ int $scaling.scaleDownAfterSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: {stabilizationWindowSeconds: {{ int $scaling.scaleUpAfterSeconds }}}
        scaleDown: {stabilizationWindowSeconds: {{ int $scaling.scaleDownAfterSeconds }}}
  triggers:
    - type: postgresql
      metricType: AverageValue
      authenticationRef:
        name: {{ include "toolfleet.name" (dict "root" $ "part" "ledger") }}
      metadata:
        targetQueryValue: "{{ max 1 (div (mul $worker.concurrency $scaling.targetPercent) 100) }}"
        activationTargetQueryValue: "0"
        query: |
          {{- include "toolfleet.demand" (dict "fleet" $.Values.fleet "queue" $queue) | nindent 10 }}
{{- end }}
{{- end }}
{{- if not $standing }}
{{- fail "Some queue needs minReplicas of 1 or more: a new turn reaches the ledger, and wakes the other queues, only through a worker." }}
{{- end }}
{{- if .Values.autoscaling.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "toolfleet.metadata" (dict "root" . "part" "ledger") | nindent 2 }}
spec:
  secretTargetRef:
    - parameter: connection
      name: {{ quote .Values.secret.name }}
      key: {{ quote .Values.secret.keys.databaseUrl }}
{{- end }}
