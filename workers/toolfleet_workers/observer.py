"""The interface through which a worker is watched. Logs, metrics, Flower, Sentry and OpenTelemetry are all observers.

Events carry ids, names and codes. They never carry arguments, outputs or messages.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol


class CallEvent(NamedTuple):
    """One committed change to a call."""

    #: The state that the call reached, such as "running" or "succeeded", or a note such as "duplicate".
    kind: str
    #: The call's state when the event was reported. It may have moved on since this change.
    state: str
    ref: str
    #: The tool's name, or "(unregistered)" if the model named a tool that the actor does not have.
    tool: str
    tenant: str
    queue: str
    #: When the change was made, in seconds since the epoch on the ledger's clock.
    at: float
    #: How often the handler has been started so far.
    attempts: int
    #: The error code, such as "APPROVAL_DENIED". For an unknown outcome it is the cause, such as "TIMEOUT".
    code: str | None
    #: The class of the exception that led to this change.
    error: str | None
    #: If the call goes back to wait for another attempt: how the last one ended, such as "retry" or "lost".
    retry_reason: str | None
    #: At the first attempt of a call that needed no approval: the seconds since it was admitted.
    waited: float | None
    #: The id of the person who approved or denied the call.
    approver: str | None
    #: The ref of the earlier call that this one repeats.
    duplicate_of: str | None
    #: For an item of a bulk call: that call's ref.
    parent: str | None
    #: The trace headers that the turn was sent with.
    trace: Mapping[str, str]
    #: When the call's turn was recorded, on the same clock as `at`.
    admitted_at: float = 0.0
    #: Whether the change is the result of an attempt that has just stopped, and not of a timer or a decision.
    ends_attempt: bool = False


class TurnEvent(NamedTuple):
    """A turn that has just been recorded."""

    tenant: str
    calls: int
    #: How many of its calls were rejected at admission.
    rejected: int
    at: float
    #: For a page of a bulk call's items: that call's ref.
    parent: str | None
    trace: Mapping[str, str]


class ObservedCall(Protocol):
    """A call while an attempt at it runs."""

    @property
    def ref(self) -> str: ...
    @property
    def call_id(self) -> str: ...
    @property
    def conversation(self) -> str: ...
    @property
    def attempt(self) -> int: ...
    @property
    def trace(self) -> Mapping[str, str]: ...
    @property
    def outcome(self) -> str | None:
        """How the attempt ended for this call, such as "succeeded" or "raised". It is None until the end."""

    @property
    def code(self) -> str | None:
        """The error code of that outcome, if it has one."""


class ObservedAttempt(Protocol):
    """One attempt at a call, or at a batch of calls."""

    @property
    def tool_name(self) -> str: ...
    @property
    def tenant(self) -> str: ...
    @property
    def step(self) -> str:
        """It is "run" for the handler. Others include "undo", "read_back" and "dry_run"."""

    @property
    def calls(self) -> Sequence[ObservedCall]: ...


class Place(NamedTuple):
    """Where an exception was raised."""

    #: "handler", the name of a hook, or a part of the worker such as "scheduler".
    part: str
    tool: str | None = None
    ref: str | None = None
    tenant: str | None = None


class LoopBlocked(Exception):
    """Is passed to `Observer.raised` while code blocks an event loop. Its traceback shows where that code stands."""


class Observer:
    """Override the methods that you need, and pass an instance in `Fleet(observers=[...])`.

    An exception from any method is logged and never reaches a call.
    """

    #: The kinds of event that `call_changed` receives, or None for all. Unwanted events are never built.
    event_kinds: Collection[str] | None = None

    def turn_admitted(self, event: TurnEvent) -> None:
        """A new turn has been recorded."""

    def call_changed(self, event: CallEvent) -> None:
        """A change to a call has been committed, by this worker, the command line, the API or the console."""

    def needs_attention(self, event: CallEvent) -> None:
        """A person should look at a call. The kind is "unknown", "contradicted", "undo_failed" or "undo_unknown"."""

    def attempting(self, attempt: ObservedAttempt) -> AbstractContextManager[object] | None:
        """Returns a context manager, such as a span, to hold while the attempt runs. It runs in the attempt's task."""
        return None

    def raised(self, error: BaseException, place: Place) -> None:
        """A handler, a hook or the worker raised an unexpected exception. Its text may quote arguments."""

    def throttled(self, limit: str) -> None:
        """A call that was due had to wait for the limit with this name."""

    def dead_letter(self, reason: str) -> None:
        """A message from the broker could not be used."""
