"""Holds and pauses. A hold is a claim's lock on a resource, or on one slot of a concurrency limit."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import case, delete, select

from toolfleet_workers.ledger.schema import holds, pauses
from toolfleet_workers.ledger.sql import Clock, among, insert_rows
from toolfleet_workers.ledger.tx import Tx


class Hold(NamedTuple):
    name: str
    slot: int
    token: str


_ADD = insert_rows(holds, ["name", "slot", "token", "worker"])
_TAKE = _ADD.on_conflict_do_nothing().returning(holds.c.name, holds.c.slot)
_TAKEN = select(holds.c.name, holds.c.slot, holds.c.token).where(among(holds.c.name))
_RELEASE = delete(holds).where(among(holds.c.name, holds.c.slot, holds.c.token))
_PAUSED = select(pauses.c.name, pauses.c.until - Clock()).where(among(pauses.c.name), pauses.c.until > Clock())
_DROP_PAUSES = delete(pauses).where(among(pauses.c.name))
_pause = insert_rows(pauses, ["name", "until"])
_PAUSE = _pause.on_conflict_do_update(
    index_elements=[pauses.c.name],
    set_={"until": case((pauses.c.until > _pause.excluded.until, pauses.c.until), else_=_pause.excluded.until)},
)


def taken(tx: Tx, names: Collection[str]) -> list[Hold]:
    return [Hold(*row) for row in tx.run_rows(_TAKEN, [(name,) for name in names])]


def take(tx: Tx, wanted: Sequence[Hold], worker: str) -> set[tuple[str, int]]:
    """Try to take these slots, and return the ones that were free and are now held."""
    rows = [(*hold, worker) for hold in sorted(wanted)]
    if tx.guesses:
        tx.guesses.finds_nothing(_TAKEN, [(hold.name,) for hold in wanted])
        tx.guesses.insert(_ADD, rows)
        return {hold[:2] for hold in wanted}
    return {(name, slot) for name, slot in tx.run_rows(_TAKE, rows)}


def release(tx: Tx, held: Sequence[Hold]) -> None:
    """Release these slots. One that has since passed to another claim token is left alone."""
    tx.write(_RELEASE, list(map(tuple, held)))


def paused_for(tx: Tx, names: Collection[str]) -> dict[str, float]:
    """Return the seconds of pause that are left, for each of these limits that is paused."""
    return dict(tx.run_rows(_PAUSED, [(name,) for name in names]))


def pause(tx: Tx, until: Mapping[str, float]) -> None:
    """Pause each limit until the given time. An existing pause is never shortened."""
    tx.run_rows(_PAUSE, sorted(until.items()))


def drop_pauses(tx: Tx, names: Collection[str]) -> None:
    tx.run_rows(_DROP_PAUSES, [(name,) for name in names])
