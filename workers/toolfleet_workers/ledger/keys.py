"""Which turn has each dedupe key, and how often the same call has failed."""

from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import bindparam, case, delete, exists, select, update

from toolfleet_workers.ledger.schema import calls, failure_counts, keys, turns
from toolfleet_workers.ledger.sql import among, given, insert_rows
from toolfleet_workers.ledger.turns import WITH_TURNS, pairs
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.records import FORGOTTEN, CallRecord, TurnRecord

FAILURE_SECONDS = 3600

_ADD = insert_rows(keys, ["key", "identity"])
_TAKEN = select(keys.c.key).where(among(keys.c.key))
_TAKE = _ADD.on_conflict_do_nothing().returning(keys.c.key)
_EXPIRED = keys.c.expires_at <= bindparam("now")
_DROP_EXPIRED = delete(keys).where(among(keys.c.key), _EXPIRED)
_OWNERS = (
    WITH_TURNS.join(keys, keys.c.identity == turns.c.identity)
    .where(among(keys.c.key), calls.c.key == keys.c.key, calls.c.duplicate_of.is_(None))
    .where(keys.c.expires_at.is_(None) | ~_EXPIRED)
)
_OF_FORGOTTEN = select(keys.c.key).where(
    among(keys.c.key), ~_EXPIRED, ~exists().where(turns.c.identity == keys.c.identity)
)
_FREE = delete(keys).where(among(keys.c.key, keys.c.identity))
_new = given(keys.c.key, keys.c.identity, keys.c.expires_at)
_KEEP = (
    update(keys)
    .where(keys.c.key == _new["key"], keys.c.identity == _new["identity"])
    .values(expires_at=_new["expires_at"])
)
_count = insert_rows(failure_counts, ["name", "count", "expires_at"])
_COUNT_FAILURE = _count.on_conflict_do_update(
    index_elements=[failure_counts.c.name],
    set_={
        "count": case((failure_counts.c.expires_at > bindparam("now"), failure_counts.c.count + 1), else_=1),
        "expires_at": _count.excluded.expires_at,
    },
).returning(failure_counts.c.name, failure_counts.c.count)


def take(tx: Tx, wanted: Mapping[str, str]) -> dict[str, tuple[TurnRecord, CallRecord]]:
    """Give each key to the turn with that identity. Returns the owners of those that were not free."""
    owners: dict[str, tuple[TurnRecord, CallRecord]] = {}
    if not (missing := sorted(wanted)):
        return owners
    if tx.guesses:
        tx.guesses.finds_nothing(_TAKEN, [(key,) for key in missing])
        tx.guesses.insert(_ADD, [(key, wanted[key]) for key in missing])
        return owners
    for _ in range(10):
        taken = {key for (key,) in tx.run_rows(_TAKE, [(key, wanted[key]) for key in missing])}
        missing = [key for key in missing if key not in taken]
        owners |= find(tx, missing)
        # A key that was neither free nor owned has expired, or was freed in between.
        if not (missing := [key for key in missing if key not in owners]):
            return owners
        tx.run_rows(_DROP_EXPIRED, [(key,) for key in missing], now=tx.now)
    raise RuntimeError("A key is neither free nor owned.")


def find(tx: Tx, names: Collection[str]) -> dict[str, tuple[TurnRecord, CallRecord]]:
    if not names:
        return {}
    found = pairs(tx, tx.run_rows(_OWNERS, [(key,) for key in names], now=tx.now))
    owners = {call.key: (turn, call) for turn, call in found if call.key and call.holds_key}
    rest = [(key,) for key in names if key not in owners]
    return owners | {key: FORGOTTEN for (key,) in tx.run_rows(_OF_FORGOTTEN, rest, now=tx.now)}


def free(tx: Tx, owned: Sequence[tuple[str, str]]) -> None:
    """Frees keys. Each row is a key and the identity of the turn that has it."""
    tx.write(_FREE, owned)


def keep_until(tx: Tx, owned: Sequence[tuple[str, str, float]]) -> None:
    tx.write(_KEEP, owned)


def count_failures(tx: Tx, names: Collection[str]) -> dict[str, int]:
    """Count one more failure under each name."""
    return dict(
        tx.run_rows(_COUNT_FAILURE, [(name, 1, tx.now + FAILURE_SECONDS) for name in sorted(names)], now=tx.now)
    )
