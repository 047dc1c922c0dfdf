"""Holding the calls that an operator has paused. They are parked under the pause's name until it is lifted."""

from collections.abc import Iterable

from toolfleet_contracts import Actor
from toolfleet_workers.lifecycle.call_fields import Policy
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import PAUSED, Step
from toolfleet_workers.tools.controls import Control, Controls

#: The steps that start work upstream. Polls, cancels and read-backs only finish what has been started.
_HELD_STEPS = frozenset({Step.RUN, Step.LIST_ITEMS, Step.UNDO})
#: A paused call is looked at after this long, or after its age if that is more, in case its waking was missed.
_BACKSTOP = 3600.0


def name_of(fleet: str, pause: Control | None = None) -> str:
    """Without a pause, it returns how all such names of the fleet start."""
    return f"{PAUSED}{fleet}|{pause.operation if pause else ''}"


def is_disabled(controls: Controls, tool: str, policy: Policy, actor: Actor) -> bool:
    return controls.disables(tool, actor) or controls.disables(policy.get("item_of", tool), actor)


def pause_of(controls: Controls, turn: TurnRecord, call: CallRecord) -> Control | None:
    """Returns the pause that holds the call. One that is to be refused is not held, and an undo is never refused."""
    if call.step not in _HELD_STEPS or call.due_at is None:
        return None
    if call.step is not Step.UNDO and is_disabled(controls, call.tool, call.policy, turn.actor):
        return None
    return controls.pausing(call.tool, turn.actor) or controls.pausing(call.policy.get("item_of", ""), turn.actor)


def hold(turn: TurnRecord, call: CallRecord, pause: Control, now: float) -> None:
    assert call.step is not None
    if call.waits_for != (name := name_of(turn.fleet, pause)):
        turn.note(call, "waiting", reason="pause", name=pause.subject or None)
    turn.plan(call, call.step, now + max(_BACKSTOP, now - turn.created_at), waits_for=name)


def hold_new(controls: Controls, turns: Iterable[TurnRecord], now: float) -> None:
    """Holds the paused calls that have just become due. A batch in doubt is left to be held as a whole."""
    for turn in turns:
        for call in list(turn.changed.values()):
            is_due = call.due_at is not None and call.due_at <= now
            if is_due and not call.batch and (pause := pause_of(controls, turn, call)):
                hold(turn, call, pause, now)


def free_changed(controls: Controls, turns: Iterable[TurnRecord], now: float) -> None:
    """A resume wakes calls in the ledger and not in cached records, so saving one of those would park it again."""
    for turn in turns:
        for call in list(turn.changed.values()):
            if call.step and (call.waits_for or "").startswith(PAUSED):
                if pause := pause_of(controls, turn, call):
                    hold(turn, call, pause, now)
                elif not call.batch:
                    turn.plan(call, call.step, now)
