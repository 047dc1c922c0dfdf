"""How many calls wait, by tool and reason. One call of each kind is explained as its own page would explain it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from toolfleet_workers.ledger import controls, open_calls, turns
from toolfleet_workers.ledger.limit_use import Rows
from toolfleet_workers.ledger.open_calls import Group
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.steps import PAUSED, Lane
from toolfleet_workers.service import explaining
from toolfleet_workers.tools.limit import limit_of_count
from toolfleet_workers.tools.registry import Registry

#: The reasons whose `name` is that of a limit or a queue, and so tells nothing of any call.
_NAMED = ("limit", "breaker", "backoff", "no_worker")
_OF_STATE = {"pending": "deferred", "pending_approval": "approval", "unknown": "unknown"}


class Waiting(NamedTuple):
    #: As in `Wait`, or "unknown" for calls whose outcome someone has to find out.
    reason: str
    name: str | None
    tool: str
    calls: int
    #: When the first of them was received.
    since: float


def read(tx: Tx, registry: Registry, tenants: Sequence[str] | None, use: Rows) -> tuple[list[Waiting], bool]:
    """Returns the waiting calls, most first, and whether there may be more than were counted."""
    counted = [each(tx, registry.name, tenants) for each in (open_calls.scheduled, open_calls.by_state)]
    paused = {each.tenant for each in controls.in_force(tx, registry.name) if each.kind == "pause"}
    trouble = {row.name: "backoff" for rows in use.pauses.values() for row in rows}
    trouble |= {row.name: "breaker" for rows in use.open_breakers.values() for row in rows}
    counts, firsts = Counter[Any](), dict[Any, int]()
    for group in (group for each in counted for group in each.groups):
        kind = _kind(group, paused, trouble)
        counts[kind] += group.calls
        firsts[kind] = min(group.first, firsts.get(kind, group.first))

    refs = open_calls.refs(tx, list(firsts.values()))
    loaded = turns.load_calls(tx, list(refs.values()))
    examples = {kind: loaded[refs[first]] for kind, first in firsts.items() if refs.get(first) in loaded}
    merged: dict[tuple[str, str | None, str], Waiting] = {}
    for kind, view in zip(examples, explaining.views(tx, registry, list(examples.values())), strict=True):
        # A call that has started since it was counted was waiting for a worker.
        reason = _OF_STATE.get(kind[1]) or (view.waiting.reason if view.waiting else "worker")
        key = (reason, view.waiting.name if view.waiting and reason in _NAMED else None, view.tool)
        since, old = view.created_at.timestamp(), merged.get(key)
        merged[key] = Waiting(*key, counts[kind] + (old.calls if old else 0), min(since, old.since if old else since))
    return sorted(merged.values(), key=lambda each: -each.calls), any(each.is_cut for each in counted)


def _kind(group: Group, paused: set[str], trouble: dict[str, str]) -> tuple[Any, ...]:
    """Calls of one kind wait for the same reason, whatever their tenants."""
    name = group.waits_for or ""
    line = (bool(name), name.startswith(PAUSED), name == group.lane, limit_of_count(name), trouble.get(name))
    lane = Lane.parse(group.lane) if group.lane else None
    where = lane and (lane.queue, lane.tenant if lane.tenant in paused else None)
    return group.tool, group.state, group.step, group.parked, group.duplicate, line, where
