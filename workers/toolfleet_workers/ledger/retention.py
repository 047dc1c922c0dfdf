"""Forgetting payloads. Identities, states and audit events stay, so an old turn never runs again."""

from typing import Any

from sqlalchemy import Column, Table, delete, select, text, tuple_, update

from toolfleet_contracts.identity import make_ref
from toolfleet_workers.ledger.schema import (
    bad_messages,
    calls,
    keys,
    notices,
    outputs,
    pages,
    pauses,
    strikes,
    turns,
)
from toolfleet_workers.ledger.tx import Tx

STEP = 500

_PAYLOADS = ("arguments", "masked", "message", "output", "images", "evidence", "preview")


def purge(tx: Tx, fleet: str, older_than: float) -> tuple[int, bool]:
    """One step. Returns how many turns it purged, and whether another step would find more to do."""
    cutoff = tx.now - older_than
    old = (
        select(turns.c.id, turns.c.identity)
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
    identities = {turn_id: identity for turn_id, identity in tx.run(old)}
    if ids := list(identities):
        bulk = select(calls.c.turn_id, calls.c.position).where(
            calls.c.turn_id.in_(ids), calls.c.terms["bulk"].as_string().is_not(None)
        )
        if refs := [make_ref(identities[turn_id], position) for turn_id, position in tx.run(bulk)]:
            tx.run(delete(pages).where(pages.c.ref.in_(refs)))
        tx.run(update(calls).where(calls.c.turn_id.in_(ids)).values(dict.fromkeys(_PAYLOADS) | {"truncated": False}))
        tx.run(delete(outputs).where(outputs.c.turn_id.in_(ids)))
        tx.run(update(turns).where(turns.c.id.in_(ids)).values(purged=True, revision=turns.c.revision + 1))
    dropped = [
        _drop(tx, keys, keys.c.expires_at < tx.now),
        _drop(tx, strikes, strikes.c.expires_at < tx.now),
        _drop(tx, pauses, pauses.c.until < tx.now),
        _drop(tx, notices, notices.c.fleet == fleet, notices.c.created_at < cutoff),
        _drop(tx, bad_messages, bad_messages.c.fleet == fleet, bad_messages.c.at < cutoff),
    ]
    return len(ids), STEP in (len(ids), *dropped)


def _drop(tx: Tx, table: Table, *conditions: Any) -> int:
    primary: list[Column[Any]] = list(table.primary_key)
    some = select(*primary).where(*conditions).limit(STEP).with_for_update(skip_locked=True).correlate(None)
    return tx.run(delete(table).where(tuple_(*primary).in_(some))).rowcount
