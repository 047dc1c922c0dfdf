"""Turning the ledger's records into observers' events, which leave out all text from models and tools."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from toolfleet_contracts import State
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.observer import CallEvent, TurnEvent

UNREGISTERED = "(unregistered)"
#: The notes in the audit trail that need a person, as an unknown outcome does.
ALARMING_NOTES = frozenset({"contradicted", "undo_failed", "undo_unknown"})

_CODE = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
_EMPTY: Mapping[str, Any] = MappingProxyType({})


def turn_event(turn: TurnRecord, now: float) -> TurnEvent:
    rejected = sum(call.state is State.REJECTED for call in turn.calls)
    return TurnEvent(
        turn.tenant, len(turn.calls), rejected, now, turn.parent, MappingProxyType(turn.trace) if turn.trace else _EMPTY
    )


def call_event(
    turn: TurnRecord, call: CallRecord, kind: str, detail: Mapping[str, Any] | None, now: float
) -> CallEvent:
    """Makes the event for one line of the audit trail."""
    code = error = retry_reason = waited = None
    if detail:
        code = detail.get("cause") or detail.get("code")
        error, retry_reason = detail.get("error"), detail.get("after")
        # The time that a person takes to approve says nothing about the fleet.
        if call.started_at == now and kind == "running" and not call.approver:
            waited = now - turn.created_at
    return CallEvent(
        str(kind),
        str(call.state),
        turn.ref(call),
        call.tool if call.queue else UNREGISTERED,  # a name that no tool had is the model's own text
        turn.tenant,
        call.queue,
        now,
        call.attempts,
        code and code_name(code),
        error,
        retry_reason,
        waited,
        call.approver,
        call.duplicate_of,
        turn.parent,
        MappingProxyType(turn.trace) if turn.trace else _EMPTY,
        turn.created_at,
        call.stopped_at == now,
    )


def unknown_event(turn: TurnRecord, call: CallRecord, now: float) -> CallEvent:
    """Makes the event for a call that has just been reported as unknown."""
    causes = (detail for position, kind, detail in turn.events if position == call.position and kind == State.UNKNOWN)
    # Without such a line, the call became unknown earlier and its read-back has now found nothing.
    return call_event(turn, call, State.UNKNOWN, next(causes, None) or {"cause": "NOT_CONFIRMED"}, now)


def code_name(code: str | None) -> str:
    """Returns a tool's error code only if it looks like a code, since a sentence could quote arguments."""
    return str(code) if code and _CODE.fullmatch(code) else "OTHER"
