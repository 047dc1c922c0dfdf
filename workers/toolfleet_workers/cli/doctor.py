"""`toolfleet doctor`. It uses each server as a worker would, and never shows an error's text, which can quote a URL."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Literal, NamedTuple

import redis
import typer

from toolfleet_contracts import Actor, ConfigurationError, FleetError
from toolfleet_producers import Client
from toolfleet_producers.broker import Broker
from toolfleet_producers.broker.redis_clients import redis_client
from toolfleet_producers.broker.redis_urls import RedisUrl, is_redis_url
from toolfleet_producers.broker.trouble import cause_of
from toolfleet_workers.cli.common import App, AsJson, Exit, load_fleet, out, plain, print_json
from toolfleet_workers.draining import needs
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.ledger import encryption, migrations, releases, status
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.ledger.write_check import write_nothing
from toolfleet_workers.scheduling.claims import Rate
from toolfleet_workers.scheduling.limits.redis_rates import RedisRates
from toolfleet_workers.settings import Settings
from toolfleet_workers.telemetry.servers import intake_length
from toolfleet_workers.tools import catalog
from toolfleet_workers.tools.limit import count_name

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red"}
_PATIENCE = 10


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warn", "fail"]
    found: str
    mend: str = ""


def doctor(app: App, as_json: AsJson = False) -> None:
    """Check the broker, the ledger, its schema, Redis, the workers and their time to stop, and say how to mend each."""
    fleet = load_fleet(app)
    failed = False
    for finding in examine(fleet, fleet.settings()):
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


def examine(fleet: Fleet, settings: Settings) -> Iterator[Finding]:
    yield from (of_broker := list(check_broker(fleet, settings)))
    yield from check_rates(fleet, settings)
    yield from check_ledger(fleet, settings, ask_workers=of_broker[0].verdict == "ok")
    yield from _stopping(fleet, settings)
    for fault in fleet.mounts.faults:
        yield Finding("mounts", "fail", fault, "Start it, or correct its address. The other tools work meanwhile.")


def check_broker(fleet: Fleet, settings: Settings) -> Iterator[Finding]:
    from toolfleet_workers.hosting.round_trip import round_trip  # it imports Celery, which other commands do without

    try:
        broker = Broker.shared(fleet.name, settings.broker_url)
        round_trip(broker, sorted(fleet.registry.queues))
        waiting = intake_length(broker)
    except ConfigurationError as error:
        yield Finding("broker", "fail", "There is no usable URL.", str(error))
    except Exception as error:
        yield _unusable("broker", broker.location, "TOOLFLEET_BROKER_URL", error)
    else:
        yield Finding("broker", "ok", f"{broker.location} carries messages; waiting for a worker: {waiting}.")
        if broker.redis:
            yield from _eviction("broker", broker.redis)


def check_rates(fleet: Fleet, settings: Settings) -> Iterator[Finding]:
    url, variable = settings.rate_store_url, "TOOLFLEET_REDIS_URL" if settings.redis_url else "TOOLFLEET_BROKER_URL"
    if not fleet.registry.uses_rates:
        yield Finding("redis", "ok", "No limit has a rate, so it is not needed.")
        return
    if not url or not is_redis_url(url):
        mend = "Set TOOLFLEET_REDIS_URL to a redis://, rediss://, sentinel:// or sentinels:// URL."
        yield Finding("redis", "fail", "Rate limits are counted in Redis, and there is none.", mend)
        return
    try:
        server = RedisUrl.parse(url, variable)
        with contextlib.closing(RedisRates(url)) as store:
            store.check(Rate(count_name(fleet.name, "doctor", secrets.token_hex(8)), 0.001, 1))
    except ConfigurationError as error:
        yield Finding("redis", "fail", "There is no usable URL.", str(error))
    except Exception as error:
        yield _unusable("redis", server.location, variable, error)
    else:
        yield Finding("redis", "ok", f"{server.location} counts rates.")
        if url != settings.broker_url:
            yield from _eviction("redis", server)


def _eviction(check: str, url: RedisUrl) -> Iterator[Finding]:
    with contextlib.suppress(redis.RedisError), redis_client(url, _PATIENCE) as client:
        memory = client.info("memory")
        if memory.get("maxmemory") and (policy := memory.get("maxmemory_policy")) != "noeviction":
            found = f"When it is full it drops keys ({policy}), and with them messages and rates."
            yield Finding(check, "warn", found, "Set maxmemory-policy to noeviction.")


def _unusable(check: str, location: str, variable: str, error: Exception) -> Finding:
    cause = cause_of(error)
    return Finding(check, "fail", f"Cannot use {location} ({cause.text}).", cause.mend.format(url=variable))


def check_ledger(fleet: Fleet, settings: Settings, ask_workers: bool = False) -> Iterator[Finding]:
    try:
        database = Database(settings.database_url, patience=_PATIENCE)
    except ConfigurationError as error:
        yield Finding("ledger", "fail", "There is no usable URL.", str(error))
        return
    with contextlib.closing(database):
        try:
            schema = _schema(database.query(migrations.current))
            yield (
                _writable(database, fleet)
                if schema.verdict == "ok"
                else Finding("ledger", "ok", f"{database.location} answers.")
            )
            if database.is_sqlite:
                yield Finding("ledger", "warn", "SQLite serves one machine.", "For several, use PostgreSQL.")
            yield schema
            if schema.verdict == "ok":
                yield from _encryption(database, fleet.name, settings)
                yield _workers(fleet, settings, database.query(status.read, fleet.name), ask_workers)
                database.query(releases.refresh, fleet.registry)
                if tools := fleet.registry.catalog.conflicts:
                    yield Finding("tools", "fail", f"The workers differ in: {tools}.", catalog.ADVICE)
        except LedgerUnavailable as error:
            mend = "Start the server, or correct the host, the database and the login in TOOLFLEET_DATABASE_URL."
            yield Finding("ledger", "fail", str(error), mend)
        except Exception as error:
            mend = "Check the options in TOOLFLEET_DATABASE_URL, and that its user may use the toolfleet_ tables."
            yield Finding("ledger", "fail", _explain(database, error), mend)


def _encryption(database: Database, fleet: str, settings: Settings) -> Iterator[Finding]:
    try:
        state = database.query(encryption.read, fleet)
        encryption.codec_of(fleet, settings.keyring, state)
    except ConfigurationError as error:
        yield Finding("encryption", "fail", "The keys do not fit the ledger.", str(error))
        return
    if state and not state.is_uniform:
        yield Finding(
            "encryption", "warn", "Older turns are under another key, or none.", "Run `toolfleet keys rotate`."
        )
    elif state and settings.keyring and settings.keyring.accepts_plain:
        yield Finding("encryption", "warn", "Unencrypted messages are let in.", "Take `plain` out of the keys.")
    elif state:
        yield Finding("encryption", "ok", f"The ledger is encrypted with the key {state.writing}.")


def _writable(database: Database, fleet: Fleet) -> Finding:
    try:
        with database.transaction() as tx:
            write_nothing(tx, fleet.name)
    except Exception as error:
        mend = (
            "Let this user write to the file and to its folder."
            if database.is_sqlite
            else "Point TOOLFLEET_DATABASE_URL at the primary, as a user who may change each toolfleet_ table and use "
            "its sequence. If commits wait for a synchronous standby, check that one is up."
        )
        found = f"It answers, but takes no writes. {_explain(database, error)}"
        return Finding("ledger", "fail", found, mend)
    return Finding("ledger", "ok", f"{database.location} takes writes.")


def _explain(database: Database, error: Exception) -> str:
    if isinstance(error, LedgerUnavailable):
        return str(error)
    cause = getattr(error, "orig", error)
    return f"Cannot use {database.location} ({getattr(cause, 'sqlite_errorname', type(cause).__name__)})."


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


def _workers(fleet: Fleet, settings: Settings, found: status.Status, ask: bool) -> Finding:
    up = sum(worker.state == "up" for worker in found.workers)
    if ask and up:
        try:
            with Client(fleet.name, broker_url=settings.broker_url, patience_seconds=_PATIENCE) as client:
                client.tools(Actor(tenant="-", id="-"))
        except FleetError:
            mend = "Read their logs, and check that they have this TOOLFLEET_BROKER_URL and are not far behind."
            return Finding("workers", "fail", f"The ledger has {up} up, but none answers through the broker.", mend)
    if unserved := sorted(queue for queue in fleet.registry.queues if not found.queue(queue).workers):
        mend = f"Run `toolfleet worker --queue {','.join(unserved)}`, unless an autoscaler does that when calls come."
        return Finding("workers", "warn", f"No worker serves: {', '.join(unserved)}.", mend)
    return Finding("workers", "ok", f"Each queue is served; {up} up.")
