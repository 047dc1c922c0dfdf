"""Purging old payloads. States and audit events stay, until `forgetting` deletes their turns."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import (
    Column,
    Table,
    Text,
    cast,
    delete,
    false,
    literal_column,
    null,
    or_,
    select,
    text,
    true,
    tuple_,
    update,
)

from toolfleet_workers.ledger.payloads import CALL_TEXTS, POLICY_PAYLOADS
from toolfleet_workers.ledger.schema import (
    bad_messages,
    breakers,
    budgets,
    cache,
    calls,
    failure_counts,
    keys,
    limit_requests,
    notices,
    outputs,
    pauses,
    progress,
    rates,
    turns,
)
from toolfleet_workers.ledger.sql import among, update_rows
from toolfleet_workers.ledger.steps import HEADS, STEP, ids_of, one_step
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.records import TurnRecord

_PAYLOADS = dict[str, Any].fromkeys((*CALL_TEXTS, "images"), null()) | {"truncated": false()}
_DAY = 86400
_PLAN = update_rows(turns, ["id"], ["id", "purge_at"])
_POLICIES = update_rows(calls, ["turn_id", "position"], ["turn_id", "position", "policy"])
_POLICY_OF = select(calls.c.turn_id, calls.c.position, calls.c.policy)
_QUOTES_ARGUMENTS = or_(*(cast(calls.c.policy, Text).contains(f'"{name}"') for name in sorted(POLICY_PAYLOADS)))
_QUOTING = _POLICY_OF.where(among(calls.c.turn_id), _QUOTES_ARGUMENTS)
# These are sent as one statement: in a busy worker, each round trip also waits for Python's lock.
_PURGE = (
    update(calls).where(among(calls.c.turn_id)).values(_PAYLOADS),
    *(delete(table).where(among(table.c.turn_id)) for table in (outputs, progress)),
    update(turns)
    .where(among(turns.c.id))
    .values(purged=true(), metadata=null(), purge_at=null(), revision=turns.c.revision + literal_column("1")),
)


def purge(tx: Tx, fleet: str, older_than: float) -> tuple[int, bool]:
    """Purges some turns that were closed this many seconds ago. Returns how many, and whether there may be more."""
    cutoff = tx.now - older_than
    old = HEADS.where(
        turns.c.fleet == fleet, text("NOT purged"), turns.c.created_at < cutoff, turns.c.closed_at < cutoff
    )
    heads, more = one_step(tx, old.order_by(turns.c.created_at).with_for_update(skip_locked=True))
    ids = [(head.id,) for head in heads]
    tx.run_rows(_POLICIES, [(*call, _without_payloads(policy)) for *call, policy in tx.run_rows(_QUOTING, ids)])
    for statement in _PURGE:
        tx.write(statement, ids)
    return len(ids), more


def plan_early_purges(tx: Tx, closed: Sequence[TurnRecord]) -> None:
    """Notes when closed turns have a call to purge whose tool has a retention of its own."""
    days = [
        (turn, call.policy["retention_days"])
        for turn in closed
        for call in turn.calls
        if "retention_days" in call.policy
    ]
    if days:
        tx.flush()  # a turn's id may be provisional until then
    first = {turn.id: (turn.closed_at or 0) + each * _DAY for turn, each in sorted(days, key=lambda pair: -pair[1])}
    tx.run_rows(_PLAN, list(first.items()))


def purge_early(tx: Tx, fleet: str) -> tuple[int, bool]:
    """Like `purge`, for the calls whose tools' own retention has passed."""
    due = HEADS.where(turns.c.fleet == fleet, turns.c.purge_at <= tx.now).order_by(turns.c.purge_at)
    heads, more = one_step(tx, due.with_for_update(skip_locked=True))
    if not (ids := ids_of(heads)):
        return 0, False
    found = _POLICY_OF.add_columns(turns.c.closed_at).where(calls.c.turn_id == turns.c.id, turns.c.id.in_(ids))
    purged, later = [], dict[int, float | None].fromkeys(ids)
    for turn_id, position, policy, closed_at in tx.run(found).all():
        if "retention_days" in policy and "purged" not in policy:
            if (at := (closed_at or tx.now) + policy["retention_days"] * _DAY) <= tx.now:
                purged.append((turn_id, position, _without_payloads(policy) | {"purged": True}))
            else:
                later[turn_id] = min(later[turn_id] or at, at)
    tx.run_rows(_POLICIES, purged)
    which = [(turn_id, position) for turn_id, position, _ in purged]
    for statement in (update(calls).values(_PAYLOADS), delete(outputs), delete(progress)):
        turn_id, position = statement.table.primary_key
        tx.run(statement.where(turn_id.in_(ids), tuple_(turn_id, position).in_(which)))
    tx.run_rows(_PLAN, list(later.items()))
    tx.run(update(turns).where(turns.c.id.in_(ids)).values(revision=turns.c.revision + 1))
    return len(ids), more


def drop_expired(tx: Tx, fleet: str, older_than: float) -> tuple[int, bool]:
    """Deletes some expired rows of the small tables. Returns how many, and whether there may be more."""
    cutoff = tx.now - older_than
    dropped = [
        _drop_keys(tx),
        _drop(tx, failure_counts, failure_counts.c.expires_at < tx.now),
        _drop(tx, cache, cache.c.expires_at < tx.now),
        _drop(tx, budgets, budgets.c.renews_at < tx.now - _DAY),
        _drop(tx, breakers, breakers.c.changed_at < tx.now - 7 * _DAY),
        _drop(tx, pauses, pauses.c.until < tx.now),
        _drop(tx, rates, rates.c.idle_at < tx.now),
        _drop(tx, limit_requests, limit_requests.c.until < tx.now),
        _drop(tx, notices, notices.c.fleet == fleet, notices.c.created_at < cutoff),
        _drop(tx, bad_messages, bad_messages.c.fleet == fleet, bad_messages.c.at < cutoff),
    ]
    return sum(dropped), STEP in dropped


def open_turns(tx: Tx, identities: Collection[str]) -> set[str]:
    """Returns those of the turns in which a call can still change."""
    return set(
        tx.run(select(turns.c.identity).where(turns.c.identity.in_(identities), turns.c.closed_at.is_(None))).scalars()
    )


def _without_payloads(policy: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in policy.items() if name not in POLICY_PAYLOADS}


def _drop_keys(tx: Tx) -> int:
    """Deletes expired keys. A call whose secrets are erased also loses its copy, which could reveal them."""
    some = select(keys.c.key).where(keys.c.expires_at < tx.now).limit(STEP).with_for_update(skip_locked=True)
    dropped = tx.run(
        delete(keys).where(keys.c.key.in_(some.correlate(None))).returning(keys.c.key, keys.c.identity)
    ).all()
    if dropped:
        owners = select(turns.c.id).where(turns.c.identity.in_([identity for _, identity in dropped]))
        expired = calls.c.key.in_([key for key, _ in dropped])
        tx.run(update(calls).where(calls.c.turn_id.in_(owners), calls.c.digest == "", expired).values(key=None))
    return len(dropped)


def _drop(tx: Tx, table: Table, *conditions: Any) -> int:
    primary: list[Column[Any]] = list(table.primary_key)
    some = select(*primary).where(*conditions).limit(STEP).with_for_update(skip_locked=True).correlate(None)
    return tx.run(delete(table).where(tuple_(*primary).in_(some))).rowcount
