"""What one call costs the ledger: statements, rows, index entries and write-ahead log."""

import time

import psycopg

from benchmarks.bench import Bench
from tests.support.servers import PostgreSQL, Redis

WORKLOADS = {
    "A write by itself": {"calls": 200},
    "A read by itself": {"calls": 200, "kind": "read"},
    "4,000 turns of 1 write": {"turns": 4000, "width": 1, "wait": 0},
    "500 turns of 8 writes": {"turns": 500, "width": 8, "wait": 0},
    "4,000 turns of 1 read": {"turns": 4000, "width": 1, "wait": 0, "kind": "read"},
}
_COUNTS = """
    SELECT (SELECT sum(calls) FROM pg_stat_statements WHERE query ~ 'jsonb_array_elements|set_config|BEGIN|COMMIT'),
        (SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_user_tables), pg_current_wal_flush_lsn()
"""
_INDEX_ENTRIES = """
    SELECT count(*) FROM pg_get_wal_records_info(%s, %s)
    WHERE resource_manager = 'Btree' AND record_type IN ('INSERT_LEAF', 'INSERT_POST', 'SPLIT_L', 'SPLIT_R')
"""


def count() -> None:
    print("| For each call | Statements | Rows written | Index entries | Bytes of log |")
    with PostgreSQL(shared_preload_libraries="pg_stat_statements") as postgresql, Redis() as broker:
        for name, workload in WORKLOADS.items():
            with (
                Bench("toolfleet", postgresql, broker) as bench,
                psycopg.connect(bench.database_url, autocommit=True) as connection,
            ):
                connection.execute("CREATE EXTENSION pg_stat_statements; CREATE EXTENSION pg_walinspect")
                before = _counts(connection)
                calls = bench.measure(**workload)["calls"]
                after = _counts(connection)
                span = (before[2], after[2])
                (entries,) = connection.execute(_INDEX_ENTRIES, span).fetchone()
                (size,) = connection.execute("SELECT %s::pg_lsn - %s::pg_lsn", span[::-1]).fetchone()
            figures = [after[0] - before[0], after[1] - before[1], entries]
            print(f"| {name} |", *(f"{each / calls:.2f} |" for each in figures), f"{size / calls:,.0f} |", flush=True)


def _counts(connection: psycopg.Connection) -> tuple:
    time.sleep(11)  # an idle server process reports its counts after ten seconds
    return connection.execute(_COUNTS).fetchone()
