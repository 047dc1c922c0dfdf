"""Searches and the overview on a long history, and what the indexes for searching add to the cost of a turn."""

import contextlib
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median
from typing import Any

import psycopg

from tests.support.servers import PostgreSQL
from toolfleet_workers import Fleet
from toolfleet_workers.ledger import migrations
from toolfleet_workers.ledger.audit import Filter
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.service import overview
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.queries import Queries

TENANTS, DAYS = 10_000, 28
_INDEXES = ("turns_of_tenant", "turns_of_conversation", "turns_of_actor", "calls_by_request_id", "calls_bulk")
# Each turn has one call, which is the worst case for indexes of turns. A conversation has five turns.
_TURNS = """
    INSERT INTO toolfleet_turns (id, identity, fleet, tenant, conversation, turn, actor_id, roles, fingerprint,
        created_at, merge, dry_run, revision, outcome, ready, closed_at, purged)
    SELECT n, md5(n::text), 'bench', 'tenant-' || n / 5 % {tenants}, 'C-' || md5((n / 5)::text), n::text,
        'User-' || n / 5 % ({tenants} * 5), '[]', '', {start} + n * {gap}, 'collect', false, 2, 'complete', true,
        {start} + n * {gap}, false
    FROM generate_series({first}, {last}) n
"""
_CALLS = """
    INSERT INTO toolfleet_calls (turn_id, position, call_id, tool, effect, queue, digest, terms, arguments, state,
        reported, attempts, retries, doubts, losses, read_backs, checked, started_at, astray, settled_at, output,
        truncated, request_id, mixed)
    SELECT n, 0, 'call', 'get_order', 'read', 'default', '', '{{}}',
        '{{"order_id":"A-' || n || '","note":"The parcel came late"}}', state, state, 1, 0, 0, 0, 0, false,
        {start} + n * {gap} + 0.01, false, {start} + n * {gap} + 0.05, '{{"total":"39.90"}}', false,
        CASE WHEN n % 4 = 0 THEN 'req_' || n END, false
    FROM generate_series({first}, {last}) n,
        LATERAL (SELECT CASE WHEN n % 50 = 7 THEN 'failed' ELSE 'succeeded' END) AS ended (state)
"""


def on_history(calls: int, rounds: int) -> None:
    with PostgreSQL() as postgresql:
        url = postgresql.new_database()
        with contextlib.closing(Database(url)) as database, psycopg.connect(url, autocommit=True) as connection:
            migrations.migrate(database)
            insert = partial(_insert, connection, time.time() - DAYS * 86400, DAYS * 86400 / calls)
            began = time.perf_counter()
            with _without_indexes(connection):
                insert(1, calls)
                filled = time.perf_counter()
            print(f"{calls:,} calls of {TENANTS:,} tenants over {DAYS} days, made in {filled - began:.0f} s.")
            print(f"Building the indexes for searching took {time.perf_counter() - filled:.1f} s.")
            connection.execute("ANALYZE")
            _queries(database, connection, calls, rounds)
            _cost_of_indexes(connection, insert, calls, rounds)


def _queries(database: Database, connection: Any, calls: int, rounds: int) -> None:
    registry = Fleet("bench").registry
    old = "SELECT identity, conversation, actor_id, tenant, created_at FROM toolfleet_turns WHERE id = 40"
    identity, conversation, actor, tenant, created_at = connection.execute(old).fetchone()
    everyone, one = Caller.operator(), Caller("clerk", frozenset(), frozenset({"view"}), [tenant])
    day = datetime.fromtimestamp(created_at, UTC)
    searches = {
        "the newest calls": (everyone, Filter(), ""),
        "an old ref": (everyone, Filter(), f"{identity}-0"),
        "an old conversation": (everyone, Filter(), conversation.lower()),
        "an actor": (everyone, Filter(), actor.upper()),
        "an old request id": (everyone, Filter(), "REQ_40"),
        "one tenant's calls": (one, Filter(), ""),
        "an old argument, in one tenant": (one, Filter(), "a-40"),
        "an old argument, within an hour": (everyone, Filter(since=day, until=day + timedelta(hours=1)), "a-41"),
        "a recent argument, in all tenants": (everyone, Filter(), f"a-{calls - 100}"),
        "an old argument, in all tenants": (everyone, Filter(), "a-40"),
        "a tool that was never called": (everyone, Filter(tool="other"), ""),
    }
    print("| Search | Milliseconds | Found | Looked back |")
    for name, (caller, wanted, text) in searches.items():
        took, results = _timed(rounds, partial(Queries(database, registry, caller).find, wanted, text, None, 50))
        stopped = results.looked_back_to
        how_far = f"{(datetime.now(UTC) - stopped) / timedelta(hours=1):.1f} hours" if stopped else "as far as needed"
        print(f"| {name} | {took:.0f} | {len(results.matches)} | {how_far} |")
    print("| Overview | Milliseconds | Calls read | Calls estimated | Calls in fact |")
    for name, caller, steps in (("an hour", everyone, 1), ("7 days", everyone, 168), ("7 days, one tenant", one, 168)):
        took, found = _timed(rounds, partial(overview.read, database, registry, caller, None, 3600, steps))
        counted = "SELECT count(*) FROM toolfleet_turns WHERE created_at >= %s AND (%s OR tenant = %s)"
        (true,) = connection.execute(counted, (found.activity.start, caller is everyone, tenant)).fetchone()
        read = found.activity.read
        print(f"| {name} | {took:.0f} | {read:,} | {read * found.activity.scale:,.0f} | {true:,} |")


def _cost_of_indexes(connection: Any, insert: Callable[[int, int], None], calls: int, rounds: int) -> None:
    count, seconds = max(calls // 100, 1000), {True: [], False: []}
    for round in range(2 * rounds):
        has_indexes, first = round % 2 == 0, calls + 1 + round * count
        with connection.transaction(force_rollback=True):
            for name in () if has_indexes else _INDEXES:
                connection.execute(f"DROP INDEX toolfleet_{name}")
            began = time.perf_counter()
            insert(first, first + count - 1)
            seconds[has_indexes].append(time.perf_counter() - began)
    with_them, without = (1e6 * median(seconds[each]) / count for each in (True, False))
    sizes = (connection.execute(f"SELECT pg_relation_size('toolfleet_{name}')").fetchone()[0] for name in _INDEXES)
    print(
        f"Inserting a turn of one call takes the database {with_them:.0f} µs with these indexes and {without:.0f} µs "
        f"without. They take {sum(sizes) / calls:.0f} bytes a turn."
    )


def _insert(connection: Any, start: float, gap: float, first: int, last: int) -> None:
    for statement in (_TURNS, _CALLS):
        connection.execute(statement.format(tenants=TENANTS, start=start, gap=gap, first=first, last=last))


@contextlib.contextmanager
def _without_indexes(connection: Any) -> Any:
    made = [connection.execute(f"SELECT pg_get_indexdef('toolfleet_{name}'::regclass)").fetchone() for name in _INDEXES]
    for name in _INDEXES:
        connection.execute(f"DROP INDEX toolfleet_{name}")
    yield
    for (definition,) in made:
        connection.execute(definition)


def _timed(rounds: int, query: Callable[[], Any]) -> tuple[float, Any]:
    seconds = []
    for _ in range(rounds):
        began = time.perf_counter()
        result = query()
        seconds.append(time.perf_counter() - began)
    return 1000 * median(seconds), result
