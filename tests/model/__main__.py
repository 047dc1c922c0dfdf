"""`python -m tests.model`: play many seeds, and print the story of each kind of violation."""

import argparse
import contextlib
import gc
import logging
import os
import sys
import tempfile
import traceback
from collections import Counter

from sqlalchemy import text

from tests.model import sabotage, simulation
from tests.model.scenario import Scenario
from toolfleet_workers.ledger.database import Database


@contextlib.contextmanager
def empty_ledger(postgresql):
    if postgresql:
        with contextlib.closing(Database(postgresql)) as database, database.direct() as tx:
            tx.run(text("CREATE SCHEMA model"))
            try:
                yield f"{postgresql}?options=-csearch_path=model"
            finally:
                tx.run(text("DROP SCHEMA model CASCADE"))
    else:
        with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
            yield f"sqlite:///{folder}/ledger.db"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.model", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=60, help="for each seed")
    parser.add_argument("--postgresql", metavar="URL", help="use this database, and not SQLite")
    parser.add_argument("--tools", type=lambda names: names.split(","), help="call only these")
    parser.add_argument("--actions", type=lambda names: names.split(","), help="do only these")
    parser.add_argument(
        "--sabotage", choices=sabotage.FAULTS, help="put this fault in, and stop at the first violation"
    )
    parser.add_argument("--quiet", action="store_true", help="print violations without their stories")
    options = parser.parse_args()
    logging.disable()
    gc.freeze()
    gc.set_threshold(50_000)
    simulation.install()
    if options.sabotage:
        sabotage.FAULTS[options.sabotage]()
    broken, seen, early = Counter(), Counter(), 0
    for seed in range(options.first, options.first + options.seeds):
        with empty_ledger(options.postgresql) as url:
            scenario = Scenario(seed, url, options.tools, options.actions)
            try:
                scenario.play(options.steps)
            except Exception as error:
                rule = getattr(error, "rule", type(error).__name__)
                broken[rule] += 1
                if broken[rule] == 1 and not options.quiet:
                    print("\n".join(scenario.log), "".join(traceback.format_exception(error)), sep="\n")
                print(f"seed {seed}: {str(error)[:400]}", flush=True)
            seen += scenario.seen
            early += scenario.oracle.early_reads
        if broken and options.sabotage:
            break
    for kind, count in sorted(seen.items()):
        print(f"{count:7} {kind}")
    print(f"{early} reads started before their turn was recorded")
    print(f"{options.seeds} seeds, {seen.total()} calls, {broken.total()} with a violation {dict(broken) or ''}")
    return bool(broken)


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set decides some interleavings
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    sys.exit(main())
