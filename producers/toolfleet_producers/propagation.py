"""How a turn carries the caller's trace to the workers."""

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Protocol

from toolfleet_contracts.messages import MAX_TRACE_ENTRIES
from toolfleet_contracts.text import SLUG, random_hex
from toolfleet_producers.traceparent import TraceParent

log = logging.getLogger("toolfleet")

_NAME = re.compile(SLUG)
_VALUE = re.compile(r"[ -~]{1,8192}")
_TRACE_ID = re.compile(r"[0-9a-f]{32}")
_continued = ContextVar[TraceParent | None]("toolfleet_continued", default=None)


class TracePropagator(Protocol):
    """Reads the current trace from one tracing library. Give it to a client in `trace_propagators`."""

    def headers(self) -> Mapping[str, str]:
        """The headers that continue the current trace, or none if there is no trace.

        This is called for each turn, in the thread or task that sends it. The entry `trace_id`, of 32 lower-case
        hex digits, becomes each result's `trace_id`. The headers are stored with the turn, so put no secret in them.
        """


@contextlib.contextmanager
def continuing(parent: TraceParent | None) -> Iterator[None]:
    """The turns that are sent in this block are children of `parent`, whatever the propagators say."""
    token = _continued.set(parent)
    try:
        yield
    finally:
        _continued.reset(token)


def collect_trace(propagators: Iterable[TracePropagator]) -> dict[str, str]:
    """A turn's `trace`: the propagators' headers, and a `trace_id`, which is random if none of them gives one.

    The first propagator to give a name wins. Tracing must never stop a turn, so a propagator that raises is
    skipped, and so is any header that a worker would refuse.
    """
    trace = parent.headers() if (parent := _continued.get()) else {"trace_id": ""}
    for propagator in propagators:
        try:
            for name, value in propagator.headers().items():
                if name == "trace_id":
                    if not trace[name] and _TRACE_ID.fullmatch(value):
                        trace[name] = value
                elif len(trace) < MAX_TRACE_ENTRIES and _NAME.fullmatch(name) and _VALUE.fullmatch(value):
                    trace.setdefault(name, value)
        except Exception as error:
            log.warning("The trace propagator %s failed (%s)", type(propagator).__name__, type(error).__name__)
    trace["trace_id"] = trace["trace_id"] or random_hex(16)
    return trace
