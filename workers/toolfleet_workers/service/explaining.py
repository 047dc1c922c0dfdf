"""Why calls wait, where that takes more than their own records: workers, pauses, breakers and shared limits."""

from collections.abc import Sequence
from dataclasses import dataclass

from toolfleet_contracts import CallView
from toolfleet_contracts.views import Wait
from toolfleet_workers.ledger import breakers, controls, holds, leases, releases, turns
from toolfleet_workers.ledger.audit import Found
from toolfleet_workers.ledger.leases import Peer
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import pausing
from toolfleet_workers.lifecycle.barriers import in_order
from toolfleet_workers.lifecycle.breakers import BreakerState
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.lifecycle.steps import Lane
from toolfleet_workers.lifecycle.waits import wait
from toolfleet_workers.tools.controls import Controls
from toolfleet_workers.tools.limit import count_name, limit_of_count
from toolfleet_workers.tools.registry import Registry

_NEEDS_MORE = ("worker", "limit", "pause")
#: A worker with room has looked at a call that has been due for this many seconds.
_NOTICED_WITHIN = 2.0


@dataclass
class _Facts:
    now: float
    controls: Controls
    peers: list[Peer]
    held_backlogs: set[str]
    breakers: dict[str, BreakerState]
    paused_for: dict[str, float]
    slots_taken: list[str]
    has_free_slots: bool


def views(tx: Tx, registry: Registry, found: Sequence[Found]) -> list[CallView]:
    made = [view_of(*each) for each in found]
    vague = [
        (view, *each)
        for view, each in zip(made, found, strict=True)
        if view.waiting and view.waiting.reason in _NEEDS_MORE
    ]
    if vague:
        releases.refresh(tx, registry)
        # The registry's own are left alone: a process that is no worker would go on holding calls by stale ones.
        (in_force := Controls()).replace(0, controls.in_force(tx, registry.name))
        names = {name for _, _, call in vague for name in _counts(registry, call)}
        now, held, is_free = leases.load_of(tx, registry.name)
        taken = [hold.name for hold in holds.taken(tx, names)]
        facts = _Facts(
            now,
            in_force,
            leases.peers(tx, registry.name),
            held,
            breakers.read(tx, names),
            holds.paused_for(tx, names),
            taken,
            is_free,
        )
        for view, turn, call in vague:
            view.waiting = _explained(registry, facts, turn, call) or view.waiting
    return made


def view(tx: Tx, registry: Registry, found: Found) -> CallView:
    """Like `views`, but it also names the earlier call that this one waits for."""
    (made,), call = views(tx, registry, [found]), found[1]
    if made.waiting and made.waiting.reason == "earlier_call":
        (turn,) = turns.load(tx, registry.name, [found[0].identity])
        made.waiting.name = next((turn.ref(each) for each in in_order(turn.calls) if _holds_up(turn, each, call)), None)
    return made


def _holds_up(turn: TurnRecord, other: CallRecord, call: CallRecord) -> bool:
    if (other.settled_at and not other.step) or other.position == call.position:
        return False
    mine, theirs = call.policy.get("resource"), other.policy.get("resource")
    conflicts = (call.writes or other.writes) and (mine == theirs or not (mine and theirs))
    if turn.admitting:
        return other.step is not None
    return other.position in call.policy.get("after", ()) or (conflicts and other.position < call.position)


def _counts(registry: Registry, call: CallRecord) -> list[str]:
    """Returns the count in whose line the call is, or else those of its limits that all tenants share."""
    if call.waits_for:
        return [call.waits_for]
    listed = registry.catalog.tools.get(call.tool)
    return [
        count_name(registry.name, name, "")
        for name, limit in (listed.limits if listed else {}).items()
        if not limit["per"]
    ]


def _explained(registry: Registry, facts: _Facts, turn: TurnRecord, call: CallRecord) -> Wait | None:
    if pause := pausing.pause_of(facts.controls, turn, call):
        return wait("pause", pause.subject or None)
    if not any(peer.runs(call.tool, call.queue) for peer in facts.peers):
        return wait("no_worker", call.queue)
    names = _counts(registry, call)
    for name in names:
        if (state := facts.breakers.get(name)) and state.until:
            return wait("breaker", limit_of_count(name), None if state.probe else state.until)
        if name in facts.paused_for:
            return wait("backoff", limit_of_count(name), facts.now + facts.paused_for[name])
    if call.waits_for or not names:
        return None
    limits = {name: registry.catalog.tools[call.tool].limits[limit_of_count(name) or ""] for name in names}
    for name, limit in limits.items():
        change = facts.controls.in_force.get(("limit", limit_of_count(name) or "", "", ""))
        if limit["concurrency"] and facts.slots_taken.count(name) >= (
            (change and change.concurrency) or limit["concurrency"]
        ):
            return wait("limit", limit_of_count(name))
    # Workers report what is held only as they renew their leases, so a rate is also blamed for a call they passed over.
    is_passed_over = facts.has_free_slots and facts.now - (call.due_at or 0) >= _NOTICED_WITHIN
    is_held = is_passed_over or Lane.parse(call.lane or "").backlog in facts.held_backlogs
    return next(
        (wait("limit", limit_of_count(name)) for name, limit in limits.items() if limit["rate"] and is_held), None
    )
