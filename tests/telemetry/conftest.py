import contextlib
import os

import pytest

from tests.telemetry.support import SentryReceiver


@pytest.fixture
def sentry():
    with contextlib.closing(SentryReceiver()) as receiver:
        yield receiver


@pytest.fixture
def collector(monkeypatch):
    from tests.telemetry.otlp import Collector

    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.closing(Collector()) as receiver:
        yield receiver


@pytest.fixture
def tracing(collector, monkeypatch):
    """A block in which this process has a tracer provider. It yields a tracer, and exports at its end."""
    from tests.telemetry.otlp import provider_for

    @contextlib.contextmanager
    def tracing(**options):
        provider = provider_for(collector.endpoint, **options)
        with monkeypatch.context() as patch:
            patch.setattr("opentelemetry.trace._TRACER_PROVIDER", provider)  # the public setter works only once
            try:
                yield provider.get_tracer("application")
            finally:
                provider.shutdown()

    return tracing
