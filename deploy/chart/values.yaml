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
    encryptionKeys: encryption-keys  # may be absent
    flowerLogin: flower-login  # user:password
    oidcClientSecret: oidc-client-secret  # absent for a public client
    redisUrl: redis-url  # may be absent
    sentryDsn: sentry-dsn  # may be absent

# One Deployment for each queue, named as in the tools' queue= option. A queue may override any value of `worker`.
queues:
  default: {}

worker:
  concurrency: 100
  # Without autoscaling, minReplicas is the count. With it, 0 is allowed while some other queue keeps a worker.
  minReplicas: 2
  maxReplicas: 10
  # How long running calls may take to finish after SIGTERM. A worker exits as soon as they have ended.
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
  # The target load of each worker: its running and ready calls, as a percentage of `concurrency`.
  targetPercent: 70
  pollingSeconds: 10
  # Scaling up waits this long, because workers take a few seconds to record that a limit is holding calls back.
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
  # Sign-in to the console by OpenID Connect. It takes issuer, clientId and consoleUrl, and may have scopes,
  # sessionSeconds, idClaim, purposesClaim, purposesMap, tenantsClaim, tenantsMap, rolesClaim and rolesMap.
  oidc: {}

# For every pod, in Kubernetes' own form: TOOLFLEET_* settings, and what your tools need.
env: []
envFrom: []
volumes: []
volumeMounts: []
podAnnotations: {}
# An account that exists already. Its token is not mounted.
serviceAccountName: ""
