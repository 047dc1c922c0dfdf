"""What encryption costs, and whether cleaning keeps a saturated worker's ledger level."""

import time
from statistics import median

import psycopg

from benchmarks.bench import Bench
from tests.support.servers import PostgreSQL, Redis
from toolfleet_producers.encryption import new_key

_SIZES = """
    SELECT (SELECT count(*) FROM toolfleet_turns), (SELECT count(*) FROM toolfleet_forgotten),
        (SELECT sum(pg_total_relation_size('toolfleet_' || name)) FROM unnest(ARRAY['turns', 'calls', 'events']) name),
        pg_total_relation_size('toolfleet_forgotten')"""


def encryption(rounds: int) -> None:
    """Both fleets stay up and take turns, so that a change in the machine's speed falls on both."""
    with (
        PostgreSQL() as postgresql,
        Redis() as one,
        Redis() as other,
        Bench("toolfleet", postgresql, one) as plain,
        Bench("toolfleet", postgresql, other, TOOLFLEET_ENCRYPTION_KEYS=new_key()) as encrypted,
    ):
        print("| Encrypted over plain | Calls a second | Worker's CPU |")
        for turns, width in ((2000, 1), (250, 8)):
            pairs = [
                [bench.measure(turns=turns, width=width, wait=0) for bench in (plain, encrypted)]
                for _ in range(4 * rounds)
            ]
            ratios = [median(new[figure] / old[figure] for old, new in pairs) for figure in ("rate", "worker")]
            print(f"| {width} a turn |", *(f"{ratio - 1:+.0%} |" for ratio in ratios))


def soak(minutes: int) -> None:
    """Payloads are kept for 10 seconds and turns for 20, so every turn is purged and deleted during the run."""
    periods = {"TOOLFLEET_RETENTION_DAYS": str(10 / 86400), "TOOLFLEET_AUDIT_DAYS": str(20 / 86400)}
    with (
        PostgreSQL() as postgresql,
        Redis() as broker,
        Bench("toolfleet", postgresql, broker, **periods) as bench,
        psycopg.connect(bench.database_url, autocommit=True) as connection,
    ):
        print("| Minute | Calls/s | Turns kept | Their tables | Turns deleted | Bytes for each |")
        for minute in range(1, minutes + 1):
            until, rates = time.monotonic() + 60, []
            while time.monotonic() < until:
                rates.append(bench.measure(turns=4000, width=1, wait=0)["rate"])
            kept, deleted, size, remains = connection.execute(_SIZES).fetchone()
            sizes = f"{kept:,} | {int(size) / 1e6:.0f} MB | {deleted:,} | {remains / max(deleted, 1):.0f}"
            print(f"| {minute} | {median(rates):,.0f} | {sizes} |", flush=True)
