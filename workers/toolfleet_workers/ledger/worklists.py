"""The calls that wait for a person or for work upstream, and a conversation's turns. Each list has an index."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import and_, literal, select, text, tuple_

from toolfleet_contracts import State
from toolfleet_contracts.text import storable
from toolfleet_workers.ledger.audit import FOR_PEOPLE, PENDING, Found
from toolfleet_workers.ledger.schema import calls, turns
from toolfleet_workers.ledger.sql import Folded
from toolfleet_workers.ledger.turns import WITH_TURNS, pairs
from toolfleet_workers.ledger.tx import Tx

_TO_CHECK = text("(contradicted OR undo = 'unknown')")
_CONDITIONS: dict[str, Any] = {
    "approvals": and_(FOR_PEOPLE, calls.c.state == State.PENDING_APPROVAL.value),
    "unknown": and_(FOR_PEOPLE, calls.c.state == State.UNKNOWN.value),
    "contradicted": and_(_TO_CHECK, calls.c.contradicted),
    "undos": and_(_TO_CHECK, calls.c.contradicted.is_not(True)),
    "pending": PENDING,
}
_PAGE = 200

#: Where a call is in the ledger's order: its turn's id, and its position.
Place = tuple[int, int]


def scan(tx: Tx, fleet: str, name: str, tenants: Sequence[str] | None, after: Place = (0, 0)) -> Iterator[Found]:
    """Yields the calls of the list `name`, oldest first, without duplicates."""
    found = WITH_TURNS.where(turns.c.fleet.concat("") == fleet, _CONDITIONS[name], calls.c.duplicate_of.is_(None))
    if tenants is not None:
        found = found.where(turns.c.tenant.concat("").in_(tenants))
    place = (calls.c.turn_id, calls.c.position)
    while True:
        page = pairs(tx, tx.run(found.where(tuple_(*place) > after).order_by(*place).limit(_PAGE)))
        yield from page
        if len(page) < _PAGE:
            return
        after = (page[-1][0].id, page[-1][1].position)


def turns_of(tx: Tx, fleet: str, tenant: str, conversation: str, after: str, limit: int) -> list[tuple[str, int]]:
    """Returns the identity and weight of a conversation's turns that follow the turn `after`, oldest first."""
    mine = and_(
        Folded(turns.c.conversation) == Folded(literal(storable(conversation))),  # the form that its index has
        turns.c.fleet.concat("") == fleet,
        turns.c.tenant.concat("") == storable(tenant),
        turns.c.conversation == storable(conversation),
        turns.c.parent.is_(None),
    )
    last = tx.run(select(turns.c.id).where(mine, turns.c.identity == storable(after))).scalar() if after else None
    order = turns.c.id + 0  # else the planner may read every turn in the order of its id
    found = select(turns.c.identity, turns.c.weight).where(mine, order > (last or 0))
    return [(identity, weight) for identity, weight in tx.run(found.order_by(order).limit(limit))]
