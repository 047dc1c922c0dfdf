"""A conversation's turns, in order."""

from typing import NamedTuple

from toolfleet_workers.ledger import turns, worklists
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.lifecycle.records import TurnRecord
from toolfleet_workers.service.caller import Caller

_TURNS = 25
#: A page ends early once its turns weigh this much. See `weight.py` for the unit.
_WEIGHT = 2000


class TurnPage(NamedTuple):
    turns: list[TurnRecord]
    #: The `after` of the next page, if there is one.
    next: str | None


def page(database: Database, fleet: str, caller: Caller, tenant: str, conversation: str, after: str = "") -> TurnPage:
    """Loads the turns that follow the one with the identity `after`. A bulk call's items are left out. It blocks."""
    caller.require(Purpose.VIEW, Purpose.APPROVE)
    if not caller.covers(tenant):
        return TurnPage([], None)
    with database.direct() as tx:
        listed = worklists.turns_of(tx, fleet, tenant, conversation, after, _TURNS + 1)
        taken, room = [], _WEIGHT
        for identity, weight in listed[:_TURNS]:
            if room > 0:
                taken.append(identity)
            room -= weight
        found = sorted(filter(caller.sees, turns.load(tx, fleet, taken)), key=lambda turn: turn.id)
    return TurnPage(found, taken[-1] if len(listed) > len(taken) else None)
