"""The calls of a period, or a random sample of them if they are many. Workers keep no counters for this."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import bindparam, func, select

from toolfleet_workers.ledger import audit, search
from toolfleet_workers.ledger.audit import Filter
from toolfleet_workers.ledger.schema import calls, turns
from toolfleet_workers.ledger.sql import among, unindexed
from toolfleet_workers.ledger.tx import Tx

#: The most turns that are listed, or else that are drawn by their ids; and about how many calls are then read.
TURNS, CALLS = 20_000, 20_000

_DRAWN = (
    select(turns.c.id, turns.c.weight, turns.c.tenant)
    .where(among(turns.c.id))
    .where(unindexed((turns.c.fleet == bindparam("of_fleet")) & (turns.c.created_at >= bindparam("since"))))
    .order_by(turns.c.id)
)
_CALLS = (
    select(
        calls.c.tool,
        calls.c.state,
        turns.c.created_at,
        calls.c.started_at,
        calls.c.settled_at,
        (calls.c.approver.is_not(None) | calls.c.approval_expires_at.is_not(None)).label("asked_a_person"),
    )
    .join_from(calls, turns, calls.c.turn_id == turns.c.id)
    .where(among(calls.c.turn_id), ~turns.c.dry_run, calls.c.duplicate_of.is_(None))
)


class Sample(NamedTuple):
    #: Rows of `_CALLS`. Dry runs and duplicates are left out, since they are no work.
    calls: Sequence[Any]
    #: How many calls each of them stands for. It is 1 if they are all there are.
    scale: float


def sample(tx: Tx, fleet: str, wanted: Filter) -> Sample:
    """Every turn that passes the filter's tenants and `since` is equally likely to be in the sample."""
    chance = random.Random(0)  # so that the same ledger gives the same figures
    listed = search.newest_turns(tx, fleet, wanted, TURNS + 1).subquery()
    found, scale = list(tx.run(select(listed.c.id, listed.c.weight)).all()), 1.0
    if len(found) > TURNS:
        found, scale = _drawn(tx, fleet, wanted, chance)
    if (weight := sum(weight for _, weight in found)) > CALLS:
        kept = chance.sample(found, max(1, len(found) * CALLS // weight))
        found, scale = kept, scale * len(found) / len(kept)
    return Sample(tx.run_rows(_CALLS, [(id,) for id, _ in found]), scale)


def _drawn(tx: Tx, fleet: str, wanted: Filter, chance: random.Random) -> tuple[list[Any], float]:
    """Ids grow with time, so drawing numbers between the period's first and last id needs no list of its turns."""
    in_period = select(turns.c.id).where(turns.c.fleet == fleet, *audit.in_period(wanted))
    oldest = [
        tx.run(in_period.where(each).order_by(turns.c.created_at).limit(1)).scalar() for each in audit.EITHER_PURGED
    ]
    last = tx.run(select(func.max(turns.c.id))).scalar() or 0
    ids = range(min((id for id in oldest if id), default=last), last + 1)
    drawn = chance.sample(ids, min(TURNS, len(ids)))
    tenants, since = wanted.tenants and set(wanted.tenants), wanted.since.timestamp() if wanted.since else 0
    found = tx.run_rows(_DRAWN, [(id,) for id in drawn], of_fleet=fleet, since=since)
    theirs = [(id, weight) for id, weight, tenant in found if tenants is None or tenant in tenants]
    return theirs, len(ids) / len(drawn)
