"""`toolfleet doctor`. It names errors by their class, since their text can quote a URL's password."""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

import redis
import typer

from toolfleet_contracts import ConfigurationError
from toolfleet_producers.broker import Broker
from toolfleet_workers.cli.common import App, AsJson, Exit, load_fleet, out, plain, print_json
from toolfleet_workers.draining import needs
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.ledger import leases, migrations, status
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.settings import Settings
from toolfleet_workers.telemetry.servers import intake_length, rate_store
from toolfleet_workers.tools import catalog

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red"}


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warn", "fail"]
    found: str
    mend: str = ""


def doctor(app: App, as_json: AsJson = False) -> None:
    """Check the broker, the ledger, its schema, Redis, the workers and their time to stop, and say how to mend each."""
    fleet = load_fleet(app)
    settings, failed = fleet.settings(), False
    for check in (_broker, _redis, _ledger, _stopping):
        for finding in check(fleet, settings):
            failed |= finding.verdict == "fail"
            if as_json:
                print_json(finding._asdict())
                continue
            verdict = plain(f"{finding.verdict:<4}", _STYLES[finding.verdict])
            out.print(verdict, plain(f"{finding.check:<8} {finding.found}"), soft_wrap=True)
            if finding.mend:
                out.print(plain(f"{'':<14}{finding.mend}"), soft_wrap=True)
    if failed:
        raise typer.Exit(Exit.UNAVAILABLE)


def _broker(fleet: Fleet, settings: Settings) -> Iterator[Finding]:
    try:
        broker = Broker.shared(fleet.name, settings.broker_url)
    except ConfigurationError as error:
        yield Finding("broker", "fail", "There is no usable URL.", str(error))
        return
    try:
        waiting = intake_length(broker)
    except Exception as error:
        yield _unusable("broker", broker.location, "TOOLFLEET_BROKER_URL", error)
        return
    yield Finding("broker", "ok", f"{broker.location} answers; messages waiting for a worker: {waiting}.")
    if broker.is_redis:
        yield from _eviction("broker", broker.url)


def _redis(fleet: Fleet, settings: Settings) -> Iterator[Finding]:
    url = settings.rate_store_url
    if not fleet.registry.uses_rates:
        yield Finding("redis", "ok", "No limit has a rate, so it is not needed.")
    elif not url or not url.startswith(("redis://", "rediss://")):
        mend = "Set TOOLFLEET_REDIS_URL to a redis:// or rediss:// URL."
        yield Finding("redis", "fail", "Rate limits are counted in Redis, and there is none.", mend)
    else:
        location = Broker(fleet.name, url).location
        try:
            with rate_store(url, patience=5) as store:
                store.eval("return redis.call('TIME')", 0)
        except Exception as error:
            yield _unusable("redis", location, "TOOLFLEET_REDIS_URL", error)
            return
        yield Finding("redis", "ok", f"{location} runs scripts.")
        if url != settings.broker_url:
            yield from _eviction("redis", url)


def _eviction(check: str, url: str) -> Iterator[Finding]:
    with contextlib.suppress(redis.RedisError, TypeError, ValueError), rate_store(url, patience=5) as store:
        memory = store.info("memory")
        if memory.get("maxmemory") and (policy := memory.get("maxmemory_policy")) != "noeviction":
            found = f"When it is full it drops keys ({policy}), and with them messages and rates."
            yield Finding(check, "warn", found, "Set maxmemory-policy to noeviction.")


def _unusable(check: str, location: str, variable: str, error: Exception) -> Finding:
    kind = type(error).__name__
    if isinstance(error, ValueError | TypeError):
        mend = f"{variable} is not a valid URL. Percent-encode its password."
    elif kind in ("AuthenticationError", "AccessRefused"):
        mend = f"Check the user and the password in {variable}."
    elif kind in ("NoPermissionError", "NotAllowed", "ResponseError"):
        mend = f"Check the database or virtual host in {variable}, and what its user may do there."
    else:
        mend = f"Start the server, or correct the host and the port in {variable}."
    return Finding(check, "fail", f"Cannot use {location} ({kind}).", mend)


def _ledger(fleet: Fleet, settings: Settings) -> Iterator[Finding]:
    try:
        database = Database(settings.database_url, patience=10)
    except ConfigurationError as error:
        yield Finding("ledger", "fail", "There is no usable URL.", str(error))
        return
    with contextlib.closing(database):
        try:
            with database.direct() as tx:
                version = migrations.current(tx)
                yield Finding("ledger", "ok", f"{database.location} answers.")
                if database.is_sqlite:
                    yield Finding("ledger", "warn", "SQLite serves one machine.", "For several, use PostgreSQL.")
                yield (schema := _schema(version))
                if schema.verdict == "ok":
                    yield _workers(fleet, status.read(tx, fleet.name))
                    if tools := catalog.difference_among(peer.catalog for peer in leases.peers(tx, fleet.name)):
                        yield Finding("tools", "fail", f"The workers differ in: {tools}.", catalog.ADVICE)
        except LedgerUnavailable as error:
            mend = "Start the server, or correct the host, the database and the login in TOOLFLEET_DATABASE_URL."
            yield Finding("ledger", "fail", str(error), mend)
        except Exception as error:
            kind = type(getattr(error, "orig", error)).__name__
            mend = "Check the options in TOOLFLEET_DATABASE_URL, and that its user may use the toolfleet_ tables."
            yield Finding("ledger", "fail", f"Cannot use {database.location} ({kind}).", mend)


def _stopping(fleet: Fleet, settings: Settings) -> Iterator[Finding]:
    found = needs(fleet.tools.values(), settings)
    for need in found:
        if need.is_unmet:
            yield Finding("stopping", "fail", need.fault, need.mend)
        elif need.cut_by_grace:
            fault = f"grace_seconds is {settings.grace_seconds:g}, so a deploy could cut off a call to {need.tool}."
            yield Finding("stopping", "warn", fault, "Leave it unset: a worker then waits out its calls' timeouts.")
    if found and not any(need.is_unmet or need.cut_by_grace for need in found):
        times = ", ".join(f"{need.seconds} s on {need.queue}" for need in found)
        known = all(need.allowed is not None for need in found)
        mend = (
            "" if known else "Let its supervisor wait that long. Set TOOLFLEET_KILL_AFTER_SECONDS to have it checked."
        )
        yield Finding("stopping", "ok", f"A worker may need up to {times}.", mend)


def _schema(version: str | None) -> Finding:
    newest = migrations.REVISIONS[-1]
    if version == newest:
        return Finding("schema", "ok", f"It is at {version}.")
    if version and version not in migrations.REVISIONS:
        return Finding("schema", "fail", f"It is at {version}; this version knows {newest}.", "Upgrade toolfleet.")
    found = f"It is at {version}, and not {newest}." if version else "There are no toolfleet tables."
    return Finding("schema", "fail", found, "Run `toolfleet migrate`.")


def _workers(fleet: Fleet, found: status.Status) -> Finding:
    if unserved := sorted(queue for queue in fleet.registry.queues if not found.queue(queue).workers):
        mend = f"Run `toolfleet worker --queue {','.join(unserved)}`, unless an autoscaler does that when calls come."
        return Finding("workers", "warn", f"No worker serves: {', '.join(unserved)}.", mend)
    return Finding("workers", "ok", f"Each queue is served; {sum(w.state == 'up' for w in found.workers)} up.")
