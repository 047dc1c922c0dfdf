"""Reading from the audit trail when a turn's calls changed their states."""

from typing import NamedTuple

from sqlalchemy import select

from toolfleet_contracts import State
from toolfleet_workers.ledger.schema import events, turns
from toolfleet_workers.ledger.tx import Tx

_STATES = frozenset(State)


class StateChange(NamedTuple):
    revision: int
    position: int
    at: float
    state: str
    #: If the call went back to wait for another attempt: how the last one ended.
    retry_reason: str | None


def after(tx: Tx, identity: str, revision: int) -> list[StateChange]:
    """Returns the changes in the turn's later revisions, oldest first."""
    found = select(events.c.revision, events.c.at, events.c.entries).join(turns, turns.c.id == events.c.turn_id)
    rows = tx.run(found.where(turns.c.identity == identity, events.c.revision > revision).order_by(events.c.revision))
    return [
        StateChange(number, position, at, what, detail.get("after") if detail else None)
        for number, at, entries in rows
        for position, what, detail in entries
        if what in _STATES
    ]
