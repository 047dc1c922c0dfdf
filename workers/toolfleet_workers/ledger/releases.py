"""Publishing workers' releases, and reading the catalog from them. `lifecycle.teams` has the rules."""

import time
from collections.abc import Collection, Sequence
from contextlib import closing, suppress

from sqlalchemy import bindparam, delete, exists, func, insert, select, update
from sqlalchemy.exc import DBAPIError

from toolfleet_contracts import NotAllowed, NotFound
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.ledger.schema import releases, workers
from toolfleet_workers.ledger.sql import Clock
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import notices, teams
from toolfleet_workers.lifecycle.teams import Published
from toolfleet_workers.tools.catalog import Catalog, Listing, Release
from toolfleet_workers.tools.registry import Registry

#: A release that no longer counts is deleted once it is this old. By then a worker that published it has its lease.
_FORGET_AFTER = 3600
_PATIENCE = 5
_LOCK = 1919247206

_HAS_WORKERS = exists().where(
    workers.c.fleet == releases.c.fleet,
    workers.c.release == releases.c.digest,
    workers.c.expires_at > Clock(),
    ~workers.c.draining,
)
_HEADS = (
    select(*(releases.c[name] for name in Published.__slots__[:-1]), _HAS_WORKERS)
    .where(releases.c.fleet == bindparam("of_fleet"))
    .order_by(releases.c.started_at, releases.c.digest)
)


def published(tx: Tx, fleet: str) -> list[Published]:
    """Returns the fleet's releases, oldest first."""
    return [Published(*row) for row in tx.run(_HEADS, of_fleet=fleet)]


def publish(tx: Tx, fleet: str, new: Published, body: str, built_in: Collection[str] = ()) -> str:
    """Records a worker's release, and returns its team."""
    others = _locked(tx, fleet)
    if known := next((each for each in others if each.digest == new.digest), None):
        others.remove(new := known)
    else:
        new.team = teams.team_of(new, others, built_in)
        row = {name: getattr(new, name) for name in Published.__slots__[:-1]}
        tx.run(insert(releases).values(**row, fleet=fleet, body=body))
    if new.lasting:
        teams.take_over(new, others)
    new.started_at = tx.now
    _save(tx, fleet, [new, *others])
    return new.team


def retire(tx: Tx, fleet: str, names: Collection[str]) -> None:
    found = _locked(tx, fleet)
    for name in names:
        if any(each.has_workers and name in each.tools for each in found):
            raise NotAllowed(f"A worker still has the tool {name!r}. Stop it, or deploy it without that tool.")
        if not any(name in each.kept for each in found):
            raise NotFound(f"The fleet has no tool {name!r}.")
    for each in found:
        each.kept = [name for name in each.kept if name not in names]
    _save(tx, fleet, found)


def refresh(tx: Tx, registry: Registry) -> list[Published]:
    """Brings the registry's catalog up to date, and returns the releases."""
    known, began = registry.known, time.monotonic()
    found = published(tx, registry.name)
    counted = [each for each in found if each.has_workers or each.kept]
    if (made_from := [(each.digest, each.counted) for each in counted]) != known.made_from:
        loaded = dict(known.releases)
        loaded |= _load(tx, registry.name, [each.digest for each in counted if each.digest not in loaded])
        parts = [(loaded[each.digest], each) for each in counted if each.digest in loaded]
        listeners = {notices.for_team(kind, each.team) for release, each in parts for kind in release.listeners}
        catalog = Catalog([(release, set(each.counted)) for release, each in parts], listeners)
        with known.lock:
            if began > known.read_at:
                known.current, known.made_from = catalog, made_from
                known.releases, known.read_at = {each.digest: release for release, each in parts}, began
    known.read_at = max(began, known.read_at)
    return found


def mounted_from(url: str, fleet: str, source: str) -> list[Listing]:
    """Returns one server's tools from the newest release that has any. It returns none if the ledger cannot be read."""
    found = select(releases.c.body).where(releases.c.fleet == fleet, releases.c.body.contains(source))
    with (
        suppress(LedgerUnavailable, DBAPIError),
        closing(Database(url, _PATIENCE)) as database,
        database.direct() as tx,
    ):
        for (body,) in tx.run(found.order_by(releases.c.started_at.desc()).limit(1)):
            return [
                tool for tool in Release.model_validate_json(body).tools if tool.source and tool.source[0] == source
            ]
    return []


def _load(tx: Tx, fleet: str, digests: Sequence[str]) -> dict[str, Release]:
    found = select(releases.c.digest, releases.c.body).where(releases.c.fleet == fleet, releases.c.digest.in_(digests))
    return {digest: Release.model_validate_json(body) for digest, body in tx.run(found)} if digests else {}


def _locked(tx: Tx, fleet: str) -> list[Published]:
    if tx.connection.dialect.name == "postgresql":  # SQLite has one writer anyway
        tx.run(select(func.pg_advisory_xact_lock(_LOCK)))
    return published(tx, fleet)


def _save(tx: Tx, fleet: str, found: Sequence[Published]) -> None:
    for each in found:
        row = (releases.c.fleet == fleet, releases.c.digest == each.digest)
        if each.has_workers or each.kept or each.started_at > tx.now - _FORGET_AFTER:
            tx.run(update(releases).where(*row).values(kept=each.kept, started_at=each.started_at))
        else:
            tx.run(delete(releases).where(*row))
