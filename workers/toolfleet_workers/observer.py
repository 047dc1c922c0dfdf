"""The points at which a worker can be watched."""

import logging
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from toolfleet_contracts import State
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord

if TYPE_CHECKING:
    from toolfleet_workers.scheduling.claims import Claim

log = logging.getLogger("toolfleet")

UNREGISTERED = "(unregistered)"
ALARMING = frozenset({"contradicted", "undo_failed", "undo_unknown"})
#: The claim whose step this task or thread is taking.
running: ContextVar["Claim | None"] = ContextVar("toolfleet_claim", default=None)

_CODE = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")


class Place(NamedTuple):
    """Where an exception came from."""

    #: "handler", a hook's name, or a part of the worker.
    part: str
    tool: str | None = None
    ref: str | None = None
    tenant: str | None = None


class Observer:
    """Each method must be quick. It may be called from any of the worker's threads."""

    def recorded(self, turns: Sequence[TurnRecord], now: float) -> None:
        """A transaction has committed. Each turn's `events` and `new_results` say what it did; do not keep them."""

    def attempting(self, claim: "Claim") -> AbstractContextManager[object] | None:
        """A context to hold, in the claim's own task, while its step runs."""
        return None

    def raised(self, error: BaseException, place: Place) -> None:
        """An exception that nothing expected."""

    def throttled(self, limit: str) -> None:
        """A call that was due had to wait for this limit."""

    def dead_letter(self, reason: str) -> None:
        """A message could not be used."""


class Observers(Observer):
    """Several as one. A fault in any of them never reaches a call."""

    def __init__(self, *observers: Observer) -> None:
        self.all = list(observers)

    def recorded(self, turns: Sequence[TurnRecord], now: float) -> None:
        self._tell("recorded", turns, now)

    def attempting(self, claim: "Claim") -> AbstractContextManager[object] | None:
        contexts = []
        for observer in self.all:
            try:
                if context := observer.attempting(claim):
                    contexts.append(context)
            except Exception as error:
                _failed(observer, error)
        return _Holding(contexts) if contexts else None

    def raised(self, error: BaseException, place: Place) -> None:
        self._tell("raised", error, place)

    def throttled(self, limit: str) -> None:
        self._tell("throttled", limit)

    def dead_letter(self, reason: str) -> None:
        self._tell("dead_letter", reason)

    def _tell(self, method: str, *new_results: object) -> None:
        for observer in self.all:
            try:
                getattr(observer, method)(*new_results)
            except Exception as error:
                _failed(observer, error)


class _Holding:
    __slots__ = ("_contexts", "_entered")

    def __init__(self, contexts: Sequence[AbstractContextManager[object]]) -> None:
        self._contexts = contexts
        self._entered: list[AbstractContextManager[object]] = []

    def __enter__(self) -> None:
        for context in self._contexts:
            try:
                context.__enter__()
                self._entered.append(context)
            except Exception as error:
                _failed(context, error)

    def __exit__(self, *exc_info: Any) -> None:
        for context in reversed(self._entered):
            try:
                context.__exit__(*exc_info)
            except Exception as error:
                _failed(context, error)


def _failed(observer: object, error: Exception) -> None:
    log.error("%s failed\n%s", type(observer).__name__, describe(error, with_text=False))


class Stopwatch:
    """For `attempting`: tells how many seconds the step took."""

    __slots__ = ("_began", "_claim", "_tell")

    def __init__(self, claim: "Claim", tell: Callable[["Claim", float], None]) -> None:
        self._claim, self._tell = claim, tell

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, *exc_info: object) -> None:
        self._tell(self._claim, time.monotonic() - self._began)


class Logs(Observer):
    """Its records have the attributes of `ids`, for a formatter to show."""

    def __init__(self, exception_text: bool) -> None:
        self._exception_text = exception_text

    def recorded(self, turns: Sequence[TurnRecord], now: float) -> None:
        every_result = log.isEnabledFor(logging.DEBUG)
        for turn in turns:
            for call, what in alarms(turn):
                ref, about = turn.ref(call), _ids_of(turn, call)
                log.warning("Call %s to %s needs attention: %s", ref, call.tool, what, extra=about)
            for call in turn.new_results:
                if every_result or call.reported is State.FAILED:
                    level = logging.INFO if call.reported is State.FAILED else logging.DEBUG
                    result = f"{call.reported} ({code_name(call.code)})" if call.code else call.reported
                    log.log(
                        level, "Call %s to %s: %s", turn.ref(call), tool_name(call), result, extra=_ids_of(turn, call)
                    )

    def attempting(self, claim: "Claim") -> None:
        running.set(claim)

    def raised(self, error: BaseException, place: Place) -> None:
        where = f"The {place.part}" + (f" of {place.tool}" if place.tool else "")
        log.error(
            "%s raised%s\n%s",
            where,
            f" in {place.ref}" if place.ref else "",
            describe(error, self._exception_text),
            extra=ids(place.ref, place.tool, place.tenant, None),
        )

    def dead_letter(self, reason: str) -> None:
        log.warning("Set a message aside: %s", reason)


def ids(ref: str | None, tool: str | None, tenant: str | None, trace: Mapping[str, str] | None) -> dict[str, str]:
    """What names a call in logs and in Sentry."""
    named = {"call": ref, "tool": tool, "tenant": tenant, "trace_id": trace and trace.get("trace_id")}
    return {name: value for name, value in named.items() if isinstance(value, str)}


def _ids_of(turn: TurnRecord, call: CallRecord) -> dict[str, str]:
    return ids(turn.ref(call), tool_name(call), turn.tenant, turn.trace)


def tool_name(call: CallRecord) -> str:
    """A name that no tool had at admission is the model's own text, and is never passed on."""
    return call.tool if call.queue else UNREGISTERED


def code_name(code: str | None) -> str:
    """A tool's own code is passed on only if it looks like one, and not like a sentence."""
    return str(code) if code and _CODE.fullmatch(code) else "OTHER"


def alarms(turn: TurnRecord) -> Iterator[tuple[CallRecord, str]]:
    """What the last transaction left for a person to look into."""
    for call in turn.new_results:
        if call.reported is State.UNKNOWN and not call.duplicate_of:
            yield call, "unknown"
    for position, what, _ in turn.events:
        if what in ALARMING:
            yield turn.calls[position], what


def class_name(error: BaseException) -> str:
    """For an exception in a child process, the class that it had there."""
    lineage = getattr(error, "lineage", None) if type(error).__name__ == "RemoteError" else None
    return str(lineage[0]).rpartition(".")[2] if lineage else type(error).__qualname__


def describe(error: BaseException, with_text: bool) -> str:
    """A traceback. Without the text, it has only frames and classes, which cannot quote an argument."""
    if with_text:
        return "".join(traceback.format_exception(error)).rstrip()
    chain: list[BaseException] = []
    links: list[BaseException | None] = [error]
    while links and len(chain) < 10:
        if (link := links.pop()) is not None and not any(link is seen for seen in chain):
            chain.append(link)
            links.append(link.__cause__ or (None if link.__suppress_context__ else link.__context__))
            links += link.exceptions if isinstance(link, BaseExceptionGroup) else ()
    return "\n".join("".join(traceback.format_tb(link.__traceback__)) + class_name(link) for link in reversed(chain))
