"""Continuing the application's traces, and hiding our traffic from its Sentry and its OpenTelemetry."""

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from toolfleet_producers import otel
from toolfleet_producers.propagation import TracePropagator, collect_trace

TRACE_HEADERS = ("sentry-trace", "baggage")

_NO_SDK = nullcontext()


class SentryPropagator:
    """A default `TracePropagator`. It gives no headers unless the application has set Sentry up."""

    def headers(self) -> dict[str, str]:
        if not application_sentry():
            return {}
        scope = sys.modules["sentry_sdk"].get_current_scope()
        headers = {name: value for name, value in scope.iter_trace_propagation_headers() if name in TRACE_HEADERS}
        return {"trace_id": scope.get_trace_context()["trace_id"], **headers}


DEFAULT_PROPAGATORS: Sequence[TracePropagator] = (SentryPropagator(), otel.OpenTelemetryPropagator())


def current_trace(propagators: Sequence[TracePropagator] = DEFAULT_PROPAGATORS) -> dict[str, str]:
    """`trace_id`, and the headers with which a worker continues the trace."""
    return collect_trace(propagators)


def application_sentry() -> Any:
    """The client that `sentry_sdk.init` made, if there is one."""
    client = (sdk := _sdk()) and sdk.get_global_scope().client
    return client if client and client.is_active() and client.transport else None


def untraced() -> AbstractContextManager[object]:
    """A block of toolfleet's own traffic, which the application's Sentry and OpenTelemetry must not see.

    Sentry's integrations for Redis and SQLAlchemy would copy whole messages and rows into breadcrumbs and spans.
    Each integration first asks the current scope's client whether it is enabled, so the block runs in a
    scope whose client has no integrations.
    """
    scope = sdk.scope.use_scope(_silent_scope().fork()) if (sdk := _sdk()) else _NO_SDK
    return _both(scope, otel.attached(context)) if (context := otel.silenced()) else scope


def stop_tracing() -> None:
    """Like `untraced`, for the rest of this thread or task and for the tasks that it starts."""
    otel.silence()
    if sdk := _sdk():
        sdk.Scope.set_current_scope(_silent_scope().fork())


def resume_tracing() -> None:
    """Undo `untraced` or `stop_tracing` in a task that inherited it and is about to run the application's code."""
    otel.end_silence()
    if (sdk := _sdk()) and getattr(sdk.get_current_scope().client, "is_toolfleets", False):
        sdk.Scope.set_current_scope(sdk.Scope(ty=sdk.scope.ScopeType.CURRENT))


@contextmanager
def _both(outer: AbstractContextManager[object], inner: AbstractContextManager[object]) -> Iterator[None]:
    with outer, inner:
        yield


def _sdk() -> Any:
    """The `sentry_sdk` module, if it is already imported. Applications without Sentry do not pay to import it."""
    sdk = sys.modules.get("sentry_sdk")
    return sdk if hasattr(sdk, "get_global_scope") else None


@functools.cache
def _silent_scope() -> Any:
    from sentry_sdk.client import BaseClient
    from sentry_sdk.scope import Scope, ScopeType

    class SilentClient(BaseClient):
        is_toolfleets = True

        def is_active(self) -> bool:
            return True  # the SDK skips an inactive client, and would fall back to the application's

    scope = Scope(ty=ScopeType.CURRENT)
    scope.client = SilentClient()
    scope.client.options["before_breadcrumb"] = lambda *_: None
    return scope
