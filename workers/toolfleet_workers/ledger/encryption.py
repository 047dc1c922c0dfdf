"""Which keys a fleet's part of the ledger is encrypted with.

The ledger itself says which key is written with, and every process follows that. It changes to another key once that is
the first of every live worker, so no worker meets a key that it lacks during a rolling deploy.
"""

import hashlib
import math
import secrets as random
import time
from typing import NamedTuple

import orjson
from sqlalchemy import Text, bindparam, delete, func, insert, select

from toolfleet_producers.encryption import VARIABLE, Keyring, Undecryptable
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.payloads import PLAIN, Codec, EncryptingCodec
from toolfleet_workers.ledger.schema import secrets, workers
from toolfleet_workers.ledger.sql import Clock
from toolfleet_workers.ledger.tx import Tx

#: How many seconds old a process's knowledge of the keys may be when it starts a transaction.
FRESH_SECONDS = 1.0

_READ = select(secrets.c.value).where(secrets.c.name == bindparam("named", type_=Text))


class KeyState(NamedTuple):
    #: The id of the key that is written with, and since when.
    writing: str
    since: float
    #: The ids of all keys that payloads may be under, and whether some may be under none.
    in_use: list[str]
    has_plain: bool
    #: The key for digests, encrypted with the key that is written with.
    digest_key: str
    #: The turns up to this id have been rewritten since then.
    rewritten: int = 0

    @property
    def is_uniform(self) -> bool:
        return self.in_use == [self.writing] and not self.has_plain


class _Codecs:
    """Any thread may call it."""

    def __init__(self, fleet: str, keyring: Keyring) -> None:
        self._fleet, self._keyring = fleet, keyring
        self._known: tuple[Codec, float] = (PLAIN, -math.inf)

    def __call__(self, tx: Tx) -> Codec:
        (codec, read_at), now = self._known, time.monotonic()
        if codec is PLAIN or now - read_at > FRESH_SECONDS:
            if (state := read(tx, self._fleet)) is None and codec is not PLAIN:
                raise Undecryptable(
                    f"The ledger of the fleet {self._fleet} no longer says that it is encrypted. If an older copy has "
                    "been restored, restart the workers and `serve`."
                )
            codec = codec_of(self._fleet, self._keyring, state)
            self._known = (codec, now)
        return codec


def use_keys(database: Database, fleet: str, keyring: Keyring | None) -> None:
    """Has `database` encrypt and decrypt as the fleet does. Raises `Undecryptable` if a key is missing."""
    database.query(require_keys, fleet, keyring)
    database.codec_for = _Codecs(fleet, keyring) if keyring else None


def require_keys(tx: Tx, fleet: str, keyring: Keyring | None) -> None:
    codec_of(fleet, keyring, read(tx, fleet))


def codec_of(fleet: str, keyring: Keyring | None, state: KeyState | None) -> Codec:
    if state is None:
        return PLAIN
    missing = [key for key in state.in_use if not keyring or key not in keyring.ids]
    if missing or not keyring:
        has = f"has only {', '.join(keyring.ids)}" if keyring else "is not set"
        raise Undecryptable(
            f"The ledger of the fleet {fleet} is encrypted with the key {missing[0]}, and {VARIABLE} {has}. "
            "Nothing has been changed. Add that key; an old one can go once `toolfleet keys rotate` has finished."
        )
    return EncryptingCodec(keyring, state.writing, state.has_plain, bytes.fromhex(_digest_key(fleet, keyring, state)))


def read(tx: Tx, fleet: str) -> KeyState | None:
    value = tx.run(_READ, named=f"encryption:{fleet}").scalar()
    return KeyState(**orjson.loads(value)) if value else None


def write(tx: Tx, fleet: str, state: KeyState) -> None:
    name = f"encryption:{fleet}"
    tx.run(delete(secrets).where(secrets.c.name == name))
    tx.run(insert(secrets).values(name=name, value=orjson.dumps(state._asdict()).decode()))


def lock(tx: Tx, fleet: str, shared: bool = False) -> None:
    """Whoever changes the state takes this lock. A worker that takes a lease shares it."""
    if tx.connection.dialect.name == "postgresql":  # SQLite has one writer anyway
        number = int.from_bytes(hashlib.sha256(f"toolfleet keys {fleet}".encode()).digest()[:7])
        tx.run(select((func.pg_advisory_xact_lock_shared if shared else func.pg_advisory_xact_lock)(number)))


def first_state(tx: Tx, fleet: str, keyring: Keyring, has_plain: bool) -> KeyState:
    return KeyState(keyring.first, tx.now, [keyring.first], has_plain, _wrapped(fleet, keyring, random.token_hex(32)))


def workers_with_other_keys(tx: Tx, fleet: str, keyring: Keyring) -> list[str]:
    """Returns the names of the live workers whose first key is not this keyring's."""
    live = select(workers.c.name).where(workers.c.fleet == fleet, workers.c.expires_at > Clock())
    return sorted(tx.run(live.where(workers.c.first_key.is_distinct_from(keyring.first))).scalars())


def write_with_first(tx: Tx, fleet: str, keyring: Keyring) -> bool:
    """Has the fleet write with this keyring's first key, if every live worker agrees. Returns whether it does."""
    lock(tx, fleet)
    state = read(tx, fleet)
    if not state or workers_with_other_keys(tx, fleet, keyring):
        return False
    if state.writing != keyring.first:
        wrapped, in_use = _wrapped(fleet, keyring, _digest_key(fleet, keyring, state)), {*state.in_use, keyring.first}
        write(tx, fleet, KeyState(keyring.first, tx.now, sorted(in_use), state.has_plain, wrapped))
    return True


def _wrapped(fleet: str, keyring: Keyring, digest_key: str) -> str:
    return EncryptingCodec(keyring, keyring.first, False).encode(digest_key, f"digest key of {fleet}")


def _digest_key(fleet: str, keyring: Keyring, state: KeyState) -> str:
    return EncryptingCodec(keyring, state.writing, False).decode(state.digest_key, f"digest key of {fleet}")
