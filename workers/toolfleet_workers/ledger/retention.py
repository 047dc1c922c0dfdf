"""Forgetting payloads. Identities, states and audit events stay, so an old turn never runs again."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import Column, Table, delete, select, text, tuple_, update

from toolfleet_workers.ledger.payloads import CALL_TEXTS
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
from toolfleet_workers.ledger.tx import Tx

STEP = 500

_PAYLOADS = (*CALL_TEXTS, "images")


def purge(tx: Tx, fleet: str, older_than: float) -> tuple[int, bool]:
    """Purges up to `STEP` turns. Returns how many, and whether another call would find more to do."""
    cutoff = tx.now - older_than
    old = (
        select(turns.c.id)
        .where(
            turns.c.fleet == fleet,
            text("NOT purged"),
            turns.c.created_at < cutoff,
            turns.c.closed_at < cutoff,
        )
        .order_by(turns.c.created_at)
        .limit(STEP)
        .with_for_update(skip_locked=True)
    )
    if ids := list(tx.run(old).scalars()):
        tx.run(update(calls).where(calls.c.turn_id.in_(ids)).values(dict.fromkeys(_PAYLOADS) | {"truncated": False}))
        tx.run(delete(outputs).where(outputs.c.turn_id.in_(ids)))
        tx.run(delete(progress).where(progress.c.turn_id.in_(ids)))
        tx.run(
            update(turns).where(turns.c.id.in_(ids)).values(purged=True, metadata=None, revision=turns.c.revision + 1)
        )
    dropped = [
        _drop_keys(tx),
        _drop(tx, failure_counts, failure_counts.c.expires_at < tx.now),
        _drop(tx, cache, cache.c.expires_at < tx.now),
        _drop(tx, budgets, budgets.c.renews_at < tx.now - 86400),
        _drop(tx, breakers, breakers.c.changed_at < tx.now - 7 * 86400),
        _drop(tx, pauses, pauses.c.until < tx.now),
        _drop(tx, rates, rates.c.idle_at < tx.now),
        _drop(tx, limit_requests, limit_requests.c.until < tx.now),
        _drop(tx, notices, notices.c.fleet == fleet, notices.c.created_at < cutoff),
        _drop(tx, bad_messages, bad_messages.c.fleet == fleet, bad_messages.c.at < cutoff),
    ]
    return len(ids), STEP in (len(ids), *dropped)


def open_turns(tx: Tx, identities: Collection[str]) -> set[str]:
    """Returns those of the turns in which a call can still change."""
    return set(
        tx.run(select(turns.c.identity).where(turns.c.identity.in_(identities), turns.c.closed_at.is_(None))).scalars()
    )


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
