"""Which call leads each set of identical reads."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import delete, select

from toolfleet_workers.ledger.schema import cache
from toolfleet_workers.ledger.sql import among, insert_rows
from toolfleet_workers.ledger.tx import Tx


class Entry(NamedTuple):
    key: str
    ref: str
    actor: str
    subject: str
    expires_at: float


_LEADERS = select(cache.c.key, cache.c.ref).where(among(cache.c.key))
_DEPOSE = delete(cache).where(among(cache.c.key, cache.c.ref))
_LEAD = insert_rows(cache, Entry._fields).on_conflict_do_nothing()
_DROP_OF_SUBJECTS = delete(cache).where(among(cache.c.subject))
_DROP_OF_ACTORS = delete(cache).where(among(cache.c.actor))


def leaders(tx: Tx, keys: Collection[str]) -> dict[str, str]:
    return dict(tx.run_rows(_LEADERS, [(key,) for key in keys]))


def elect(tx: Tx, outdated: Collection[tuple[str, str]], entries: Sequence[Entry]) -> None:
    """Removes these pairs of a key and a ref, and adds each entry whose key then has no leader."""
    tx.run_rows(_DEPOSE, sorted(outdated))
    tx.run_rows(_LEAD, sorted(map(tuple, entries)))


def drop(tx: Tx, subjects: Collection[str], actors: Collection[str]) -> None:
    tx.run_rows(_DROP_OF_SUBJECTS, [(subject,) for subject in sorted(subjects)])
    tx.run_rows(_DROP_OF_ACTORS, [(actor,) for actor in sorted(actors)])
