# A fleet on one machine. docs/deployment.md has the steps.
name: toolfleet

x-toolfleet: &toolfleet
  image: ${TOOLFLEET_IMAGE:-toolfleet}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  depends_on:
    redis: {condition: service_healthy}
    migrate: {condition: service_completed_successfully}

x-broker: &broker
  TOOLFLEET_APP: ${TOOLFLEET_APP:-toolfleet_workers.demo.shop:fleet}
  TOOLFLEET_BROKER_URL: redis://:${REDIS_PASSWORD:?set it to letters and digits}@redis:6379/0

x-ledger: &ledger
  TOOLFLEET_DATABASE_URL: postgresql://toolfleet:${POSTGRES_PASSWORD:?set it to letters and digits}@postgres:5432/toolfleet

x-keys: &keys
  TOOLFLEET_ENCRYPTION_KEYS: ${TOOLFLEET_ENCRYPTION_KEYS:-}

services:
  redis:
    image: redis:7
    command: [redis-server, --requirepass, "${REDIS_PASSWORD}", --appendonly, "yes", --maxmemory-policy, noeviction]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]  # for your orchestrator
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 30

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: toolfleet
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["ledger:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      # Check over TCP, because the server already answers on its Unix socket while it initialises.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, toolfleet]
      interval: 2s
      retries: 30

  migrate:
    <<: *toolfleet
    command: [migrate]
    environment: *ledger
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  worker:
    <<: *toolfleet
    command: [worker]
    environment:
      <<: [*broker, *ledger, *keys]
      TOOLFLEET_HTTP_HOST: 0.0.0.0
      TOOLFLEET_HTTP_PORT: "9100"
      TOOLFLEET_KILL_AFTER_SECONDS: ${TOOLFLEET_KILL_AFTER_SECONDS:-630}
      TOOLFLEET_TASK_EVENTS: "true"
      SENTRY_DSN: ${SENTRY_DSN:-}
    stop_grace_period: ${TOOLFLEET_KILL_AFTER_SECONDS:-630}s  # at most; a worker exits once its calls have ended
    deploy:
      replicas: 2
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9100/readyz', timeout=4)"]
      interval: 10s
      start_period: 30s

  flower:
    <<: *toolfleet
    command: [flower, --address, 0.0.0.0, --port, "5555"]
    environment:
      <<: *broker
      FLOWER_BASIC_AUTH: ${FLOWER_BASIC_AUTH:?set it to user:password}
    ports: ["127.0.0.1:5555:5555"]

  serve:
    <<: *toolfleet
    profiles: [serve]
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: [*broker, *ledger, *keys]
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz', timeout=4)"]
      interval: 10s
      start_period: 30s

volumes:
  redis:
  ledger:
