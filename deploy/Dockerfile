# The base image for your tools. From the root of a clone:
#
#     docker build -t toolfleet -f deploy/Dockerfile .
#
# docs/deployment.md shows how to extend it.
ARG PYTHON=3.11

FROM python:${PYTHON}-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY contracts contracts
COPY producers producers
COPY workers workers
RUN python -m venv /opt/toolfleet && /opt/toolfleet/bin/pip install --no-cache-dir ".[encryption,flower,oidc,serve]"

FROM python:${PYTHON}-slim
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp toolfleet
COPY --from=build /opt/toolfleet /opt/toolfleet
ENV PATH=/opt/toolfleet/bin:$PATH PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1
WORKDIR /app
# The user is numeric, so that Kubernetes can tell that it is not root.
USER 10001:10001
# The exec form runs no shell, so the worker itself receives SIGTERM.
ENTRYPOINT ["toolfleet"]
CMD ["worker"]
