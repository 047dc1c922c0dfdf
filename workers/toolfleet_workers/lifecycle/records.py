"""A turn and its calls as the ledger holds them, and the few ways in which they may be changed."""

from dataclasses import dataclass, field
from typing import Any, Literal

from toolfleet_contracts import Actor, Code, Effect, Outcome, State
from toolfleet_contracts.codes import Problem
from toolfleet_contracts.identity import make_ref, split_ref
from toolfleet_contracts.results import Undo
from toolfleet_contracts.states import FINAL, TRANSITIONS, WAITING
from toolfleet_workers.lifecycle.call_fields import (
    Admitted,
    Approval,
    Attempts,
    BulkItems,
    Deferring,
    Result,
    Scheduling,
)
from toolfleet_workers.lifecycle.steps import PAUSED, SUSPECT, SUSPECT_AFTER, Step
from toolfleet_workers.tools.outputs import Whole

#: How many requests may wait for one turn's results. Beyond that, the oldest find out by asking again.
MAX_WATCHERS = 16


#: The reasons to stop that come from outside the turn.
CALLED_OFF = (Code.CANCELLED, Code.DEADLINE_PASSED)


#: What the audit trail records besides the states that a call reaches.
Note = Literal[
    "approval_given", "confirmed", "edited", "waited", "waiting", "request_sent",
    "admitted", "completed", "contradicted", "deferred", "duplicate", "followed", "handler_stopped", "held",
    "items_settled", "late_success", "moved", "not_cancelled", "read_back", "repeated", "undo_done",
    "undo_failed", "undo_retried", "undo_started", "undo_unknown", "upheld", "retry_asked",
]  # fmt: skip
#: One line of the audit trail: a position, a state that was reached or a note, and details. It holds no payload.
Event = tuple[int, str, dict[str, Any] | None]


@dataclass(slots=True, eq=False)
class CallRecord(Deferring, BulkItems, Approval, Result, Attempts, Scheduling, Admitted):
    #: The arguments as admission loaded them, for the first attempt on the same worker. They are not stored.
    loaded: Any = None

    @property
    def writes(self) -> bool:
        return self.effect is not Effect.READ

    @property
    def shown_arguments(self) -> str | None:
        return self.masked or self.arguments

    @property
    def verifying(self) -> bool:
        """Whether its first read-back is still to come. Until then an unknown call is not reported."""
        return self.step is Step.READ_BACK and not self.read_backs

    @property
    def in_line(self) -> bool:
        """Whether it waits for a limit or a resource, in line with the other calls of its tool that do."""
        waits = self.waits_for not in (None, self.lane) and self.step not in (Step.FOLLOW, Step.ADMIT_PAGES)
        return waits and not (self.waits_for or "").startswith(PAUSED)

    @property
    def in_doubt(self) -> bool:
        """Whether it, or an item of it, is reported as unknown."""
        return self.unknown_items > 0 or (self.state is State.UNKNOWN and not self.verifying)

    @property
    def went_well(self) -> bool:
        return self.state is State.SUCCEEDED or self.code == Code.DRY_RUN

    @property
    def untouched(self) -> bool:
        """Whether it waits, and has certainly changed nothing so far."""
        return not self.uncertain_attempts and (self.state in WAITING or self.state is State.PENDING_APPROVAL)

    @property
    def kept_resource(self) -> str | None:
        """The resource that it holds while it is pending."""
        return self.policy.get("resource") if self.state is State.PENDING and self.deferral and self.writes else None

    @property
    def holds_key(self) -> bool:
        if self.key is None or self.duplicate_of:
            return False
        if self.state is State.SUCCEEDED:
            return self.unknown_items > 0 or ("key_ttl" in self.policy and self.undo != "done")
        return self.state not in FINAL or (bool(self.contradicted) and "key_ttl" in self.policy)


@dataclass(slots=True, eq=False)
class TurnRecord:
    identity: str
    fleet: str
    tenant: str
    conversation: str
    turn: str
    actor_id: str
    roles: list[str]
    #: Equal for the same turn sent again. Empty if one of its calls has no digest.
    fingerprint: str
    created_at: float
    merge: str = "collect"
    dry_run: bool = False
    format: str | None = None
    reply_queue: str | None = None
    #: The kinds of listener that the fleet had at admission.
    listeners: list[str] | None = None
    trace: dict[str, str] | None = None
    request_id: str | None = None
    #: For a page of a bulk call's items: that call's ref, and the index of the first item.
    parent: str | None = None
    first_item: int | None = None

    id: int = 0
    revision: int = 0
    outcome: Outcome = Outcome.PENDING
    #: Whether every call has a result.
    ready: bool = False
    #: Why no more calls may start.
    stop: str | None = None
    deadline_at: float | None = None
    #: What is left of the deadline while approvals pause it.
    time_left: float | None = None
    #: When a deadline or an approval runs out.
    wake_at: float | None = None
    #: Who is told of new results: pairs of a reply queue and a request id.
    watchers: list[list[str]] | None = None
    #: When the turn was closed: from then on none of its calls can change.
    closed_at: float | None = None
    purged: bool = False
    #: What it costs to load the turn. See `weight.py` for the unit.
    weight: int = 1
    #: The application's own data about the turn, as JSON text.
    metadata: str | None = None
    #: Whether none of its calls may start yet, because some had to be admitted by another team's workers.
    admitting: bool | None = None

    # The fields below are not columns of the turn.
    calls: list[CallRecord] = field(default_factory=list)
    known_actor: Actor | None = None
    #: The calls that the current transaction has changed, and the audit events that it has added.
    changed: dict[int, CallRecord] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    #: Calls with a new result.
    new_results: list[CallRecord] = field(default_factory=list)
    #: Calls without a new result, but with a change that their duplicates should follow.
    to_follow: list[CallRecord] = field(default_factory=list)
    #: Calls with a change to what admission recorded: their queue, policy, arguments, digest or key.
    amended: dict[int, CallRecord] = field(default_factory=dict)
    whole_outputs: dict[int, Whole] = field(default_factory=dict)
    #: For each call that has left a line: what it waited for, and its tool.
    lines_left: list[tuple[str, str]] = field(default_factory=list)
    #: For each call that is no longer pending and had kept a resource: that resource, and its ref.
    resources_left: list[tuple[str, str]] = field(default_factory=list)
    #: Calls' newest progress, as JSON.
    progress: dict[int, str] = field(default_factory=dict)
    #: The turn's `Standing`, once it has one, and the calls that have changed since that last looked.
    standing: Any = None
    unseen: dict[int, CallRecord] = field(default_factory=dict)
    #: The memory that the record takes, as `TurnCache` has estimated it.
    size: int = 0

    @property
    def actor(self) -> Actor:
        if self.known_actor is None:
            self.known_actor = Actor(tenant=self.tenant, id=self.actor_id, roles=frozenset(self.roles))
        return self.known_actor

    def ref(self, call: CallRecord) -> str:
        return make_ref(self.identity, call.position)

    def has_purged(self, call: CallRecord) -> bool:
        return self.purged or "purged" in call.policy

    def repeats_own(self, call: CallRecord) -> bool:
        return (call.duplicate_of or "").startswith(self.identity)

    def own_original(self, call: CallRecord) -> CallRecord | None:
        """Returns the call of this turn that `call` repeats, if there is one."""
        return self.calls[split_ref(call.duplicate_of or "")[1]] if self.repeats_own(call) else None

    def add_watcher(self, watcher: list[str] | None) -> None:
        if watcher and self.closed_at is None and watcher not in (self.watchers or ()):
            self.watchers = [*(self.watchers or ())[1 - MAX_WATCHERS :], watcher]

    def touch(self, call: CallRecord) -> None:
        self.changed[call.position] = self.unseen[call.position] = call

    def amend(self, call: CallRecord) -> None:
        self.touch(call)
        self.amended[call.position] = call

    def forget_changes(self) -> None:
        """Clears the record of the current transaction's changes, once they are committed."""
        self.changed, self.amended, self.whole_outputs, self.progress = {}, {}, {}, {}
        self.events, self.new_results, self.to_follow, self.lines_left = [], [], [], []

    def note(self, call: CallRecord, what: Note | State, **detail: Any) -> None:
        self._note(call, what, detail)

    def move(self, call: CallRecord, state: State, **detail: Any) -> None:
        self._move(call, state, detail)

    def end(self, call: CallRecord, state: State, problem: Problem | None, now: float, **detail: Any) -> None:
        """Give the call a result, and drop whatever was planned or claimed for it."""
        self._move(call, state, {"code": problem.code, **detail} if problem else detail)
        call.code, call.message, call.next_step = problem or (None, None, None)
        call.settled_at = now
        call.batch = call.loaded = None
        self.unplan(call)

    def undone(self, call: CallRecord, undo: Undo, **detail: Any) -> None:
        """Record how the call's undo ended."""
        call.undo = undo
        self.unplan(call)
        self._note(call, f"undo_{undo}", detail)
        self.new_results.append(call)

    def plan(self, call: CallRecord, step: Step, at: float, waits_for: str | None = None) -> None:
        """Make `step` due at `at`."""
        if call.waits_for:
            self.stop_waiting(call)
        kind = call.batch or (SUSPECT if call.worker_losses >= SUSPECT_AFTER and step is Step.RUN else step)
        call.lane = f"{self.fleet}|{call.queue}|{call.tool}|{kind}|{self.tenant}"
        call.step, call.due_at, call.waits_for = step, at, waits_for
        call.token = call.worker = None
        self.changed[call.position] = self.unseen[call.position] = call

    def watch(self, call: CallRecord, name: str | None, since: float, now: float) -> None:
        """Plans a look at the calls that this one follows: a duplicate's original, or a bulk call's items.

        A change under `name` makes the look due at once. In case that is missed there is a timer, which slows with the
        time `since` they last changed.
        """
        self.plan(call, Step.FOLLOW, now + min(max(2 * (now - since), 0.1), 600), waits_for=name)

    def stop_waiting(self, call: CallRecord) -> None:
        if call.waits_for and call.in_line:
            self.lines_left.append((call.waits_for, call.tool))
        call.waits_for = None

    def unplan(self, call: CallRecord) -> None:
        if call.waits_for:
            self.stop_waiting(call)
        call.step = call.lane = call.due_at = call.token = call.worker = None
        self.changed[call.position] = self.unseen[call.position] = call

    def _move(self, call: CallRecord, state: State, detail: dict[str, Any]) -> None:
        """The only way to change a call's state, so that none changes without its audit event."""
        # A contradicted result is in doubt, so a person may correct it although its state is final.
        if state not in TRANSITIONS[State.UNKNOWN if call.contradicted else call.state]:
            raise AssertionError(f"A call cannot go from {call.state} to {state}.")
        if call.deferral and (resource := call.kept_resource):
            self.resources_left.append((resource, self.ref(call)))
        call.state = state
        self._note(call, state, detail)

    def _note(self, call: CallRecord, what: str, detail: dict[str, Any]) -> None:
        self.changed[call.position] = self.unseen[call.position] = call
        if detail and None in detail.values():
            detail = {name: value for name, value in detail.items() if value is not None}
        self.events.append((call.position, what, detail or None))


#: Stands for a call whose turn has been deleted, where a dedupe key or a duplicate still leads to it.
FORGOTTEN = (TurnRecord("", "", "", "", "", "", [], "", 0.0), CallRecord(0, "", "", "", {}))
