"""The state of limits' breakers. One that is closed, with no failure to count, has no row."""

from collections.abc import Collection
from dataclasses import astuple

from sqlalchemy import delete, select

from toolfleet_workers.ledger.schema import breakers
from toolfleet_workers.ledger.sql import among, insert_rows
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.breakers import BreakerState

_COLUMNS = [column.name for column in breakers.c]
_READ = select(breakers).where(among(breakers.c.name))
_new = insert_rows(breakers, _COLUMNS)
_LOCK = _new.on_conflict_do_update(index_elements=["name"], set_={"probe": breakers.c.probe}).returning(breakers)
_SAVE = _new.on_conflict_do_update(index_elements=["name"], set_={name: _new.excluded[name] for name in _COLUMNS[1:]})
_DROP = delete(breakers).where(among(breakers.c.name))


def read(tx: Tx, names: Collection[str]) -> dict[str, BreakerState]:
    return {row[0]: BreakerState(*row) for row in tx.run_rows(_READ, [(name,) for name in names])}


def lock(tx: Tx, names: Collection[str]) -> dict[str, BreakerState]:
    rows = [(name, 0, None, None, tx.now) for name in sorted(names)]
    return {row[0]: BreakerState(*row) for row in tx.run_rows(_LOCK, rows)}


def save(tx: Tx, states: Collection[BreakerState]) -> None:
    tx.run_rows(_SAVE, [astuple(state) for state in states if state.failures])
    tx.run_rows(_DROP, [(state.name,) for state in states if not state.failures])
