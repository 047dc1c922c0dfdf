"""The trace that a turn belongs to: the application's own, if it uses Sentry."""

import re
import sys
import threading
from contextvars import ContextVar
from typing import Any

from toolfleet_contracts.text import random_hex

TRACE_HEADERS = ("sentry-trace", "baggage")

_HEADER = re.compile(r"[ -~]{1,8192}")
#: The threads that move payloads to and from the broker and the ledger.
_PLUMBING = re.compile(r"toolfleet-(publisher|listener|consumer|recorder|events|http)")
#: Set while any other thread holds a connection to the ledger.
plumbing = ContextVar("toolfleet_plumbing", default=False)


def current_trace() -> dict[str, str]:
    """`trace_id`, and the headers with which a worker continues the trace."""
    if not (client := application_sentry()):
        return {"trace_id": random_hex(16)}
    hide_plumbing(client)
    scope = sys.modules["sentry_sdk"].get_current_scope()
    headers = {
        name: value
        for name, value in scope.iter_trace_propagation_headers()
        if name in TRACE_HEADERS and _HEADER.fullmatch(value)
    }
    return {"trace_id": scope.get_trace_context()["trace_id"], **headers}


def application_sentry() -> Any:
    """The client that `sentry_sdk.init` made, if there is one. The SDK is never imported just to ask."""
    global_scope = getattr(sys.modules.get("sentry_sdk"), "get_global_scope", None)
    client = global_scope and global_scope().client
    return client if client and client.is_active() and client.transport else None


def hide_plumbing(client: Any) -> None:
    """Switch a client's integrations off for toolfleet's own traffic, and nowhere else.

    Those for Redis and SQLAlchemy would copy whole messages and rows into breadcrumbs and spans.
    The SDK has no option for this, but each integration asks the client whether it is on.
    """
    if "get_integration" in vars(client):
        return
    find = client.get_integration

    def get_integration(name_or_class: Any) -> Any:
        hidden = plumbing.get() or _PLUMBING.match(threading.current_thread().name)
        return None if hidden else find(name_or_class)

    client.get_integration = get_integration
