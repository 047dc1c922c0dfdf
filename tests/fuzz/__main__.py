"""Fuzzes the targets in turn, one process at a time, until they have used the CPU time that was asked for."""

import argparse
import importlib.util
import itertools
import json
import resource
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.fuzz.targets import TARGETS

#: The CPU seconds of one visit to a target, for each unit of its weight.
_VISIT = 15


def _cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _visit(name, seconds, folder):
    before = _cpu_seconds()
    with open(folder / f"{name}.log", "w") as log:
        command = [sys.executable, "-m", "tests.fuzz.session", name, str(seconds), str(folder)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=log, check=False)
    if done.returncode:
        (folder / "findings" / f"{name}-exit.txt").write_bytes((folder / f"{name}.log").read_bytes()[-8000:])
    return Counter({} if done.returncode else json.loads(done.stdout), seconds=_cpu_seconds() - before)


def _summary(totals, findings):
    lines = [f"{'target':16}{'CPU seconds':>12}{'executions':>12}{'reached':>12}{'findings':>10}"]
    for name, counts in [*totals.items(), ("all", sum(totals.values(), Counter()))]:
        found = len(list(findings.glob("*.txt" if name == "all" else f"{name}-*.txt")))
        lines.append(f"{name:16}{counts['seconds']:12.0f}{counts['executions']:12}{counts['reached']:12}{found:10}")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"by default all of: {', '.join(TARGETS)}")
    parser.add_argument("--minutes", type=float, default=60, help="of CPU time, for all the targets together")
    parser.add_argument("--folder", type=Path, default=Path(".fuzz"), help="for inputs, findings and summary.txt")
    parser.add_argument("--replay", type=Path, metavar="INPUT", help="check one finding again, without atheris")
    options = parser.parse_args()
    if options.replay:
        TARGETS[options.replay.name.partition("-")[0]].run(options.replay.read_bytes())
        return print("It passes.")
    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"there is no target {min(unknown)!r}")
    if not importlib.util.find_spec("atheris"):
        parser.error("fuzzing needs atheris: pip install atheris")
    (findings := options.folder / "findings").mkdir(parents=True, exist_ok=True)
    totals = {name: Counter() for name in options.targets or TARGETS}
    visit = min(_VISIT, options.minutes * 60 / sum(TARGETS[name].weight for name in totals))
    for name in itertools.cycle(totals):
        if (left := options.minutes * 60 - _cpu_seconds()) <= 0:
            break
        totals[name] += _visit(name, min(left, visit * TARGETS[name].weight), options.folder)
        (options.folder / "summary.txt").write_text(_summary(totals, findings))
    print(_summary(totals, findings), end="")
    return 1 if any(findings.iterdir()) else 0


if __name__ == "__main__":
    sys.exit(main())
