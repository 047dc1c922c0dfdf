"""toolfleet against itself: with a long history, with ten times the calls, and with nothing to do."""

import time
from statistics import median

import psycopg

from benchmarks.bench import Bench, cpu_seconds, peak_megabytes
from tests.support.servers import PostgreSQL, Redis

HISTORY = 1_000_000
SHAPES = {
    "a longer run: batches of 2,000 turns, 2 then 20": [[(2000, 1)] * 2, [(2000, 1)] * 20],
    "a wider turn: 20 turns of 100 calls, then of 1,000": [[(20, 100)], [(20, 1000)]],
    "a deeper backlog: 4,000 turns at once, then 40,000": [[(4000, 1)], [(40_000, 1)]],
}


def history(rounds: int) -> None:
    with PostgreSQL() as postgresql, Redis() as broker:
        with Bench("toolfleet", postgresql, broker) as bench:
            bench.measure(turns=9700, width=1, wait=0)
        _multiply(bench.database_url, HISTORY // 10_000)
        rates: dict[str, list[float]] = {"": [], bench.database_url: []}
        for _ in range(rounds):
            for url, measured in rates.items():
                with Bench("toolfleet", postgresql, broker, database_url=url) as again:
                    measured.append(again.measure(turns=4000, width=1, wait=0)["rate"])
    empty, full = map(median, rates.values())
    print(
        f"An empty ledger: {empty:,.0f} calls/s. With {HISTORY:,} calls in it: {full:,.0f} ({full / empty - 1:+.0%})."
    )


def _multiply(url: str, times: int) -> None:
    """Copy the finished turns that are there, with their calls and events, under new identities."""
    with psycopg.connect(url, autocommit=True) as connection:
        (last,) = connection.execute("SELECT max(id) FROM toolfleet_turns").fetchone()
        fresh = {
            "id": f"id + copy * {last}",
            "turn_id": f"turn_id + copy * {last}",
            "identity": "md5(identity || copy)",
        }
        for table in ("toolfleet_turns", "toolfleet_calls", "toolfleet_events"):
            columns = [column.name for column in connection.execute(f"SELECT * FROM {table} LIMIT 0").description]
            chosen = ", ".join(fresh.get(column, f'"{column}"') for column in columns)
            connection.execute(
                f"INSERT INTO {table} SELECT {chosen} FROM generate_series(1, {times - 1}) copy, {table} ORDER BY 1"
            )
        connection.execute(f"SELECT setval('toolfleet_turns_id_seq', {last * times})")
        connection.execute("VACUUM ANALYZE")
        connection.execute("CHECKPOINT")
        assert connection.execute("SELECT count(*) FROM toolfleet_calls").fetchone()[0] == HISTORY


def tenfold(rounds: int) -> None:
    print("| Ten times the calls | Seconds | Times as long | Worker's peak memory |")
    with PostgreSQL() as postgresql, Redis() as broker:
        for name, sizes in SHAPES.items():
            seconds, memory = [[], []], [0.0, 0.0]
            for _ in range(rounds):
                for index, batches in enumerate(sizes):
                    with Bench("toolfleet", postgresql, broker) as bench:
                        runs = [bench.measure(turns=turns, width=width, wait=0) for turns, width in batches]
                        seconds[index].append(sum(run["seconds"] for run in runs))
                        memory[index] = max(memory[index], peak_megabytes(bench.worker.pid))
            small, large = map(median, seconds)
            print(
                f"| {name} | {small:.2f}, {large:.2f} | {large / small:.1f} | {memory[0]:.0f} MB, {memory[1]:.0f} MB |"
            )


def idle(seconds: int = 30) -> None:
    counting = PostgreSQL(shared_preload_libraries="pg_stat_statements")
    with (
        counting as postgresql,
        Redis() as broker,
        Bench("toolfleet", postgresql, broker) as bench,
        psycopg.connect(postgresql.url(), autocommit=True) as connection,
    ):
        connection.execute("CREATE EXTENSION pg_stat_statements")
        time.sleep(5)
        connection.execute("SELECT pg_stat_statements_reset()")
        before = cpu_seconds(bench.worker.pid)
        time.sleep(seconds)
        cpu = cpu_seconds(bench.worker.pid) - before
        ours = "SELECT sum(calls) FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_statements%'"
        (queries,) = connection.execute(ours).fetchone()
    print(f"An idle worker: {cpu / seconds:.1%} of a core, {queries / seconds:.1f} queries a second.")
