"""The outbox: what listeners, reply queues and observers are owed. A notice stays until it has been delivered."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, bindparam, delete, select, update

from toolfleet_contracts.text import digest
from toolfleet_workers.ledger.schema import notices
from toolfleet_workers.ledger.sql import Clock, PerRow, given, insert_rows
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.notices import Owed

LONGEST_PAUSE = 900


class Notice(NamedTuple):
    id: int
    kind: str
    ref: str
    queue: str | None
    tries: int


class Reader(NamedTuple):
    """A reader over HTTP of a reply queue, for these tenants or for all."""

    queue: str
    tenants: tuple[str, ...] | None


def _first_due(*conditions: ColumnElement[bool]) -> Select[str | None, str | None]:
    is_due = (notices.c.fleet == bindparam("fleet"), notices.c.tenant_digest.is_not(None), notices.c.due_at <= Clock())
    return select(notices.c.queue, notices.c.tenant_digest).where(*is_due, *conditions).limit(1)


_DUE_ON_QUEUE = PerRow({"queue": notices.c.queue}, lambda queue: _first_due(notices.c.queue == queue))
_DUE_FOR_TENANT = PerRow(
    {"queue": notices.c.queue, "tenant": notices.c.tenant_digest},
    lambda queue, tenant: _first_due(notices.c.queue == queue, notices.c.tenant_digest == tenant),
)
_ADD = insert_rows(notices, ["fleet", "kind", "ref", "queue", "tenant_digest", "created_at", "due_at", "tries"])
_ANY_DUE = (
    select(*(notices.c[name] for name in Notice._fields))
    .where(notices.c.fleet == bindparam("fleet"), notices.c.due_at <= bindparam("now"))
    .order_by(notices.c.due_at)
    .limit(bindparam("count"))
    .with_for_update(skip_locked=True)
)
_DUE = _ANY_DUE.where(notices.c.kind == bindparam("kind"))
_new = given(notices.c.id, notices.c.due_at)
_POSTPONE = update(notices).where(notices.c.id == _new["id"]).values(due_at=_new["due_at"], tries=notices.c.tries + 1)


def add(tx: Tx, fleet: str, owed: Sequence[Owed]) -> None:
    tx.write(
        _ADD,
        [(fleet, kind, ref, queue, tenant and digest(tenant), tx.now, tx.now, 0) for kind, ref, queue, tenant in owed],
    )


def take(tx: Tx, fleet: str, kind: str, count: int, pause: float) -> list[Notice]:
    """Returns notices that are due. Each falls due again, after a pause that doubles, unless it is cleared."""
    return _postponed(tx, tx.run(_DUE, fleet=fleet, kind=kind, now=tx.now, count=count), pause)


def take_kept(tx: Tx, fleet: str, queue: str, tenants: Sequence[str] | None, count: int, pause: float) -> list[Notice]:
    """Like `take`, for the results of these tenants, or of all, that are kept for a reply queue."""
    due = _ANY_DUE.where(*_kept_for(queue, tenants))
    return _postponed(tx, tx.run(due, fleet=fleet, now=tx.now, count=count), pause)


def readers_with_due(tx: Tx, fleet: str, readers: Collection[Reader]) -> set[Reader]:
    """Returns those for whom `take_kept` would find something."""
    of_all = [(reader.queue,) for reader in readers if reader.tenants is None]
    wanted = {reader: {(reader.queue, digest(tenant)) for tenant in reader.tenants or ()} for reader in readers}
    queues = {queue for queue, _ in tx.run_each(_DUE_ON_QUEUE, of_all, fleet=fleet)}
    pairs = set(map(tuple, tx.run_each(_DUE_FOR_TENANT, list(set().union(*wanted.values())), fleet=fleet)))
    return {each for each in readers if (each.queue in queues if each.tenants is None else wanted[each] & pairs)}


def clear_kept(tx: Tx, fleet: str, queue: str, tenants: Sequence[str] | None, ids: Sequence[int]) -> None:
    tx.run(delete(notices).where(notices.c.id.in_(ids), notices.c.fleet == fleet, *_kept_for(queue, tenants)))


def _kept_for(queue: str, tenants: Sequence[str] | None) -> list[ColumnElement[bool]]:
    of_tenants = [] if tenants is None else [notices.c.tenant_digest.in_(list(map(digest, tenants)))]
    return [notices.c.queue == queue, notices.c.tenant_digest.is_not(None), *of_tenants]


def _postponed(tx: Tx, rows: Iterable[Sequence[Any]], pause: float) -> list[Notice]:
    due = sorted(Notice(*row) for row in rows)
    tx.run_rows(
        _POSTPONE,
        [(n.id, tx.now + min(pause * 2 ** min(n.tries, 20), max(pause, LONGEST_PAUSE))) for n in due],
    )
    return due


def clear(tx: Tx, fleet: str, ids: Sequence[int], queue: str | None = None) -> None:
    if ids:
        of_queue = [notices.c.queue == queue] if queue else []
        tx.run(delete(notices).where(notices.c.id.in_(ids), notices.c.fleet == fleet, *of_queue))
