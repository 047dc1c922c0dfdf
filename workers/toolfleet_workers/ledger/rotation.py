"""Starting to encrypt a ledger, and bringing all of it under one key."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Column, Table, delete, exists, func, select, text, update

from toolfleet_contracts import ConfigurationError
from toolfleet_producers.encryption import VARIABLE, Keyring
from toolfleet_workers.ledger import encryption, leases, migrations, rewriting, turns
from toolfleet_workers.ledger import schema as tables
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.errors import LedgerBlocked
from toolfleet_workers.ledger.payloads import PLAIN
from toolfleet_workers.ledger.schema import breakers, budgets, cache, calls, failure_counts, holds, keys, pauses
from toolfleet_workers.ledger.sql import given, insert_rows
from toolfleet_workers.ledger.steps import HEADS, STEP, in_parts, of_fleet, one_step
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import digests
from toolfleet_workers.tools.limit import count_name

_TURNS = tables.turns
_LONGEST_START = 3600
_WRITERS = text(
    "SELECT virtualtransaction FROM pg_locks WHERE mode IN ('RowShareLock', 'RowExclusiveLock')"
    f" AND relation IN ('{_TURNS.name}'::regclass, '{calls.name}'::regclass)"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)


def _renaming(table: Table, name: str) -> Any:
    pair = given(Column("old", table.c[name].type), Column("new", table.c[name].type))
    return update(table).where(table.c[name] == pair["old"]).values({name: pair["new"]})


_RENAME = {table: _renaming(table, "name") for table in (holds, pauses, breakers, budgets)}
_RENAME_KEYS = _renaming(keys, "key")
_COPY_KEYS = insert_rows(keys, ["key", "identity", "expires_at"]).on_conflict_do_nothing()
_owner = given(calls.c.turn_id, calls.c.key, Column("new", calls.c.key.type))
_RENAME_OWNERS = (
    update(calls).where(calls.c.turn_id == _owner["turn_id"], calls.c.key == _owner["key"]).values(key=_owner["new"])
)


def start_encrypting(database: Database, fleet: str, keyring: Keyring) -> list[str]:
    """Makes the ledger an encrypted one, unless it is already. Returns the workers that must stop before it can.

    Workers with and without keys would give one resource or dedupe key two names, so they never run side by side. All
    names that are in use change here, in one transaction. Closed turns are left to `rotate`.
    """
    if database.query(encryption.read, fleet):
        return []
    is_upgrading = migrations.finish(database)
    with database.transaction(large=True, patience=_LONGEST_START) as tx:
        encryption.lock(tx, fleet)
        if encryption.read(tx, fleet):
            return []
        if (others := encryption.workers_with_other_keys(tx, fleet, keyring)) or is_upgrading:
            return others or ["those of version 0.1.0"]
        leases.reap(tx, fleet)
        has_turns = bool(tx.run(select(exists().where(of_fleet(fleet)))).scalar())
        state = encryption.first_state(tx, fleet, keyring, has_plain=has_turns)
        encryption.write(tx, fleet, state)
        tx.codec = encryption.codec_of(fleet, keyring, state)
        _key_budgets(tx, fleet)
        if has_turns:
            _key_open_turns(tx, fleet)
            _key_dedupe_keys(tx, fleet)
            for table in (cache, failure_counts):  # their rows name no fleet, and only save work
                tx.run(delete(table))
    return []


def rotate(database: Database, fleet: str, keyring: Keyring) -> Iterator[int]:
    """Rewrites every turn with the first key, while the fleet runs. Yields how many each transaction has done.

    If it is interrupted, the next run goes on from there. Once it has ended, no other key is needed.
    """
    others = start_encrypting(database, fleet, keyring)
    encryption.use_keys(database, fleet, keyring)
    with database.transaction() as tx:
        if others or not encryption.write_with_first(tx, fleet, keyring):
            names = ", ".join((others or encryption.workers_with_other_keys(tx, fleet, keyring))[:5])
            raise ConfigurationError(f"First deploy this {VARIABLE} to all workers. These have another: {names}.")
        state = encryption.read(tx, fleet)
    if state and not state.is_uniform:
        time.sleep(max(state.since + 2 * encryption.FRESH_SECONDS - tx.now, 0))  # until every process knows
        last = _last_turn(database)
        while True:
            with contextlib.suppress(LedgerBlocked):
                if (count := _rewrite_some(database, fleet, state.since, last)) is None:
                    break
                yield count
    database.scrub()


def _last_turn(database: Database) -> int:
    """Returns the id of the newest turn, once the transactions that may be writing with another key have ended.

    It watches them, and takes no lock: one would wait for any vacuum, and all workers would wait behind it.
    """
    if not database.is_sqlite:  # whose one writer is waited for below
        with database.direct(patience=_LONGEST_START) as tx:
            writers = set(tx.run(_WRITERS).scalars())
            while writers := writers & set(tx.run(_WRITERS).scalars()):
                time.sleep(0.05)
    with database.transaction() as tx:
        return tx.run(select(func.max(_TURNS.c.id))).scalar() or 0


def _rewrite_some(database: Database, fleet: str, since: float, last: int) -> int | None:
    with database.transaction(large=True, lock_wait=0.2) as tx:
        state = encryption.read(tx, fleet)
        assert state is not None
        rest = HEADS.where(of_fleet(fleet), _TURNS.c.id > state.rewritten, _TURNS.c.id <= last)
        heads = next(iter(in_parts(tx, one_step(tx, rest.order_by(_TURNS.c.id))[0])), [])
        identities = [head.identity for head in heads]
        turns.lock(tx, fleet, identities)
        loaded = turns.load(tx, fleet, identities)
        rewriting.rewrite_records(tx, loaded)
        rewriting.rewrite_bodies(tx, loaded)
        encryption.lock(tx, fleet)
        if (current := encryption.read(tx, fleet)) is None or current.since != since:
            raise ConfigurationError("The workers have changed to another key meanwhile. Rotate with their keys.")
        done = current._replace(in_use=[current.writing], has_plain=False)
        encryption.write(tx, fleet, current._replace(rewritten=heads[-1].id) if heads else done)
    return len(loaded) if heads else None


def _key_open_turns(tx: Tx, fleet: str) -> None:
    codec, after, more = tx.codec, 0, True
    while more:
        rest = HEADS.where(of_fleet(fleet), _TURNS.c.closed_at.is_(None), _TURNS.c.id > after)
        heads, more = one_step(tx, rest.order_by(_TURNS.c.id).with_for_update())
        heads, *later = in_parts(tx, heads) or [[]]
        after, more, tx.codec = heads[-1].id if heads else after, more or bool(later), PLAIN
        loaded = turns.load(tx, fleet, [head.identity for head in heads])
        tx.codec, names = codec, set[str]()
        for turn in loaded:
            turn.revision, turn.fingerprint = turn.revision + 1, codec.keyed(turn.fingerprint)
            for call in turn.calls:
                if call.waits_for and call.waits_for.rpartition(":")[2] in digests.names_of(call):
                    call.waits_for = digests.keyed_name(call.waits_for, codec.keyed)
                names.update(count_name(fleet, *count) for count in call.policy.get("scopes", {}).items())
                names.update(filter(None, [call.policy.get("resource")]))
                digests.key_all(call, codec.keyed)
        rewriting.rewrite_records(tx, loaded)
        rewriting.rewrite_bodies(tx, loaded)
        for table in (holds, pauses, breakers):
            _rename(tx, table, sorted(names))


def _key_dedupe_keys(tx: Tx, fleet: str) -> None:
    held = select(keys.c.key, _TURNS.c.id).join(_TURNS, _TURNS.c.identity == keys.c.identity, isouter=True)
    # A key whose turn has been erased names no fleet, so it is kept under both names.
    held = held.add_columns(keys.c.identity, keys.c.expires_at).where(of_fleet(fleet) | _TURNS.c.id.is_(None))
    after = ""
    while found := tx.run(held.where(keys.c.key > after, keys.c.key < "g").order_by(keys.c.key).limit(STEP)).all():
        owned = [(turn_id, key, tx.codec.keyed(key)) for key, turn_id, *_ in found if turn_id]
        tx.run_rows(_RENAME_KEYS, [pair for _, *pair in owned])
        tx.run_rows(_RENAME_OWNERS, owned)
        tx.run_rows(_COPY_KEYS, [(tx.codec.keyed(key), *rest) for key, turn_id, *rest in found if not turn_id])
        after = found[-1].key


def _key_budgets(tx: Tx, fleet: str) -> None:
    names, after = select(budgets.c.name).where(budgets.c.name < f"{fleet};").order_by(budgets.c.name), f"{fleet}:"
    while found := tx.run(names.where(budgets.c.name > after).limit(STEP)).scalars().all():
        _rename(tx, budgets, found)
        after = found[-1]


def _rename(tx: Tx, table: Table, names: Sequence[str]) -> None:
    pairs = [(name, digests.keyed_name(name, tx.codec.keyed)) for name in names]
    tx.run_rows(_RENAME[table], [(old, new) for old, new in pairs if old != new])
