"""The long chaos run: half of it on Redis, and half on RabbitMQ."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.harness import Run
from tests.chaos.verdict import Verdict
from tests.support.servers import PostgreSQL, RabbitMQ, Redis

parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
parser.add_argument("--calls", type=int, default=20_000)
parser.add_argument("--faults", type=int, default=100)
parser.add_argument("--seed", type=int, default=1)
options = parser.parse_args()

verdict, folder = Verdict(), Path(tempfile.mkdtemp(prefix="toolfleet-chaos-"))
print(f"The workers' logs are in {folder} until the run has passed.", flush=True)
with PostgreSQL() as postgresql, Redis() as redis, RabbitMQ() as rabbitmq:
    for half, broker in enumerate((redis, rabbitmq)):
        (own := folder / type(broker).__name__).mkdir()
        run = Run(own, postgresql, redis, broker, 2 * options.seed + half)
        run.run(options.calls // 2, run.schedule(options.faults // 2), verdict, lambda line: print(line, flush=True))

print(f"\n{verdict.statuses.total():,} calls, {verdict.faults.total()} faults, {verdict.effects:,} effects upstream")
print(", ".join(f"{count:,} {status}" for status, count in verdict.statuses.most_common()))
for fault, count in sorted(verdict.faults.items()):
    print(f"{count:4} x {fault}: at most {verdict.recovery[fault]:.1f} s")
for rule, names in verdict.broken.items():
    print(f"{rule}: {len(names)}", *names[:10])
if verdict.violations:
    sys.exit(1)
shutil.rmtree(folder)
