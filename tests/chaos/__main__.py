"""The long chaos run: two fifths of it on Redis, two on RabbitMQ, and one on servers that fail over."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.harness import FailoverRun, Run
from tests.chaos.verdict import Verdict
from tests.support.replicated import PostgreSQLWithStandby, RedisWithSentinels
from tests.support.servers import PostgreSQL, RabbitMQ, Redis

parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
parser.add_argument("--calls", type=int, default=20_000)
parser.add_argument("--faults", type=int, default=100)
parser.add_argument("--seed", type=int, default=1)
options = parser.parse_args()

verdict, folder = Verdict(), Path(tempfile.mkdtemp(prefix="toolfleet-chaos-"))
print(f"The workers' logs are in {folder} until the run has passed.", flush=True)


def part(name):
    (folder / name).mkdir()
    return folder / name


def carry_out(run, fifths):
    schedule = run.schedule(max(options.faults * fifths // 5, 1))
    run.run(options.calls * fifths // 5, schedule, verdict, lambda line: print(line, flush=True))


with PostgreSQL() as postgresql, Redis() as redis, RabbitMQ() as rabbitmq:
    carry_out(Run(part("Redis"), postgresql, redis, redis, 3 * options.seed), 2)
    carry_out(Run(part("RabbitMQ"), postgresql, redis, rabbitmq, 3 * options.seed + 1), 2)
with PostgreSQLWithStandby() as postgresql, RedisWithSentinels() as redis:
    carry_out(FailoverRun(part("failover"), postgresql, redis, 3 * options.seed + 2), 1)

print(f"\n{verdict.statuses.total():,} calls, {verdict.faults.total()} faults, {verdict.effects:,} effects upstream")
print(", ".join(f"{count:,} {status}" for status, count in verdict.statuses.most_common()))
print(f"{verdict.unknown_with_receipts} transactional calls were unknown")
for fault, count in sorted(verdict.faults.items()):
    print(f"{count:4} x {fault}: at most {verdict.recovery[fault]:.1f} s")
for rule, names in verdict.broken.items():
    print(f"{rule}: {len(names)}", *names[:10])
if verdict.violations:
    sys.exit(1)
shutil.rmtree(folder)
