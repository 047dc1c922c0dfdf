"""The points at which a worker can be watched."""

import contextlib
import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

from toolfleet_contracts import State
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord

if TYPE_CHECKING:
    from toolfleet_workers.dispatch.claims import Claim

log = logging.getLogger("toolfleet")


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
        """A transaction has committed. Each turn's `events` and `news` say what it did; do not keep them."""

    def attempting(self, claim: "Claim") -> AbstractContextManager[object] | None:
        """A context to hold, in the claim's own task, while its step runs."""
        return None

    def raised(self, error: BaseException, place: Place) -> None:
        """An exception that nothing expected."""

    def throttled(self, limit: str) -> None:
        """A call that was due had to wait for this limit."""

    def set_aside(self, reason: str) -> None:
        """A message could not be used."""


class Observers(Observer):
    """Several as one. A fault in any of them never reaches a call."""

    def __init__(self, *observers: Observer) -> None:
        self.all = list(observers)

    def recorded(self, turns: Sequence[TurnRecord], now: float) -> None:
        self._tell("recorded", turns, now)

    def attempting(self, claim: "Claim") -> AbstractContextManager[object] | None:
        contexts = [context for context in self._tell("attempting", claim) if context is not None]
        return _holding(contexts) if contexts else None

    def raised(self, error: BaseException, place: Place) -> None:
        self._tell("raised", error, place)

    def throttled(self, limit: str) -> None:
        self._tell("throttled", limit)

    def set_aside(self, reason: str) -> None:
        self._tell("set_aside", reason)

    def _tell(self, method: str, *news: object) -> list[AbstractContextManager[object] | None]:
        answers = []
        for observer in self.all:
            try:
                answers.append(getattr(observer, method)(*news))
            except Exception as error:
                log.error("%s failed\n%s", type(observer).__name__, describe(error, with_text=False))
        return answers


@contextlib.contextmanager
def _holding(contexts: Sequence[AbstractContextManager[object]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


class Logs(Observer):
    def __init__(self, exception_text: bool) -> None:
        self._exception_text = exception_text

    def recorded(self, turns: Sequence[TurnRecord], now: float) -> None:
        for turn in turns:
            for call, what in alarms(turn):
                log.warning("Call %s to %s needs attention: %s", turn.ref(call), call.tool, what)

    def raised(self, error: BaseException, place: Place) -> None:
        where = f"The {place.part}" + (f" of {place.tool}" if place.tool else "")
        log.error(
            "%s raised%s\n%s",
            where,
            f" in {place.ref}" if place.ref else "",
            describe(error, self._exception_text),
        )

    def set_aside(self, reason: str) -> None:
        log.warning("Set a message aside: %s", reason)


def alarms(turn: TurnRecord) -> Iterator[tuple[CallRecord, str]]:
    """What the last transaction left for a person to look into."""
    for call in turn.news:
        if call.reported is State.UNKNOWN and not call.duplicate_of:
            yield call, "unknown"
    for position, what, _ in turn.events:
        if what in ("contradicted", "undo_failed", "undo_unknown"):
            yield turn.calls[position], what


def describe(error: BaseException, with_text: bool) -> str:
    """A traceback. Without the text, it has only frames and classes, which cannot quote an argument."""
    if with_text:
        return "".join(traceback.format_exception(error)).rstrip()
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain and len(chain) < 10:
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    parts = ("".join(traceback.format_tb(link.__traceback__)) + type(link).__qualname__ for link in reversed(chain))
    return "\n".join(parts)
