# Required: your image, built on deploy/Dockerfile, with its tag or digest.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Required: where the Fleet is in that image, such as shop:fleet.
app: ""
# Required: the name given to Fleet(). The autoscaler finds its calls in the ledger by this.
fleet: ""

# A Secret that you create; the chart never holds a credential.
secret:
  name: toolfleet
  keys:
    brokerUrl: broker-url
    databaseUrl: database-url
    flowerLogin: flower-login  # user:password
    redisUrl: redis-url  # may be absent
    sentryDsn: sentry-dsn  # may be absent

# A Deployment for each, under the name that tools give in queue=. Each may override any of `worker`.
queues:
  default: {}

worker:
  concurrency: 100
  # Without autoscaling, minReplicas is the count. With it, 0 is allowed while some other queue keeps a worker.
  minReplicas: 2
  maxReplicas: 10
  # The most that running calls get after SIGTERM; a worker exits as soon as they have ended.
  # The migration Job fails, and says what to set, if a tool of the queue could need longer.
  graceSeconds: 600
  port: 9100
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Needs KEDA, and PostgreSQL as the ledger.
autoscaling:
  enabled: false
  # A worker is added for each so many per cent of `concurrency` in calls that run or could.
  targetPercent: 70
  pollingSeconds: 10
  # Workers take a few seconds to tell the ledger that a limit holds a backlog. This waits that out.
  scaleUpAfterSeconds: 30
  scaleDownAfterSeconds: 300

migration:
  enabled: true

flower:
  enabled: true
  port: 5555
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

# The HTTP server, `toolfleet serve`.
serve:
  enabled: false
  replicas: 2
  port: 8000
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

# For every pod, in Kubernetes' own form: TOOLFLEET_* settings, and what your tools need.
env: []
envFrom: []
volumes: []
volumeMounts: []
podAnnotations: {}
# An account that exists already. Its token is not mounted.
serviceAccountName: ""
