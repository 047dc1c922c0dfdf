"""toolfleet beside Celery, Taskiq, Dramatiq and DBOS, in turn, for several rounds."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.bench import Bench
from tests.chaos.proxy import Proxy
from tests.support.servers import PostgreSQL, Redis

SYSTEMS = {"toolfleet": "toolfleet", "taskiq": "Taskiq", "dramatiq": "Dramatiq", "celery": "Celery", "dbos": "DBOS"}
#: Those that have one set-up, and a record in PostgreSQL.
DURABLE = ("toolfleet", "dbos")
ONE, EIGHT, WAITING = "1 call a turn", "8 calls a turn", "8 calls of 200 ms"
WRITE, READ, HALF_LOAD = "Idle round trip of a write", "Idle round trip of a read", "p99 at half load"
FAR = ", PostgreSQL 1 ms away"
QUICK = {
    WRITE: {"calls": 200},
    READ: {"calls": 200, "kind": "read"},
    ONE: {"turns": 4000, "width": 1, "wait": 0},
    EIGHT: {"turns": 500, "width": 8, "wait": 0},
    "3 reads and a keyed write, 1,000 tenants": {"turns": 1000, "width": 4, "wait": 0, "kind": "mix"},
}
SLOW = {
    WAITING: {"turns": 500, "width": 8, "wait": 0.2},
    "8 sync calls of 20 ms": {"turns": 500, "width": 8, "wait": 0.02, "kind": "sync"},
}
PACED_SECONDS = 4

Run = dict[str, float]


def compare(rounds: int, systems: list[str], chart: Path | None) -> None:
    runs: dict[tuple[str, str], dict[bool, list[Run]]] = defaultdict(lambda: defaultdict(list))
    with PostgreSQL() as postgresql, Redis() as broker:
        for number in range(rounds):
            # Each round starts with another system, so that none always follows the same one.
            for system in systems[number % len(systems) :] + systems[: number % len(systems)]:
                figures = []
                for name, many, run in _one_round(system, postgresql, broker):
                    runs[system, name][many].append(run)
                    figures.append(f"{_figure(name, run):.1f}")
                print(f"round {number + 1}, {system}:", *figures, flush=True)

    def best(system: str, name: str) -> list[Run]:
        """Returns the runs of the system's better set-up. One with no database does the same however far that is."""
        set_ups = runs[system, name if system in DURABLE else name.removesuffix(FAR)].values()
        return (max if _is_rate(name) else min)(set_ups, key=lambda each: median(_figure(name, run) for run in each))

    def middle(system: str, name: str) -> float:
        return median(_figure(name, run) for run in best(system, name))

    names = [*QUICK, *SLOW, HALF_LOAD, ONE + FAR, WRITE + FAR]
    print("\n| Median (range) |", *(f"{SYSTEMS[system]} |" for system in systems), "As a multiple of Taskiq |")
    for name in sorted(names, key=_is_rate, reverse=True):
        form, cells = ",.0f" if _is_rate(name) else ".1f", []
        for system in systems:
            figures = [_figure(name, run) for run in best(system, name)]
            cells.append(f"{median(figures):{form}} ({min(figures):{form}} to {max(figures):{form}}) |")
        if {"toolfleet", "taskiq"} <= set(systems):
            cells.append(f"{middle('toolfleet', name) / middle('taskiq', name):.2f} |")
        print(f"| {name}, {'calls/s' if _is_rate(name) else 'ms'} |", *cells)
    parts = ("producer", "worker", "postgresql", "redis")
    print("\n| CPU, microseconds a call |", *(f"{part} |" for part in parts))
    for system in systems:
        for name in (ONE, EIGHT, WAITING) if system == "toolfleet" else (ONE,):
            spent = [median(run[part] for run in best(system, name)) for part in parts]
            print(f"| {SYSTEMS[system]}, {name} |", *(f"{each:.0f} |" for each in spent))
    if chart:
        _draw(chart, {name: {SYSTEMS[each]: middle(each, name) for each in systems} for name in (ONE, EIGHT, WAITING)})


def _one_round(system: str, postgresql: PostgreSQL, broker: Redis) -> Iterator[tuple[str, bool, Run]]:
    """Yields each workload's name, whether it had the set-up for many tasks at once, and what was measured."""
    for many in (False, True):
        # Running few tasks at once cannot be best for those that wait. Only Taskiq's other set-up may be for the rest.
        workloads = QUICK if not many else SLOW | QUICK if system == "taskiq" else SLOW
        with Bench(system, postgresql, broker, many) as bench:
            measured = {name: bench.measure(**workload) for name, workload in workloads.items()}
            if ONE in measured:
                measured[HALF_LOAD] = bench.measure(rate=measured[ONE]["rate"] / 2, seconds=PACED_SECONDS)
        yield from ((name, many, run) for name, run in measured.items())
    if system in DURABLE:
        with (
            Proxy(postgresql.port, delay=0.001) as proxy,
            Bench(system, postgresql, broker, database_url=proxy.url(postgresql.new_database())) as bench,
        ):
            yield from [(name + FAR, False, bench.measure(**QUICK[name])) for name in (WRITE, ONE)]


def _is_rate(name: str) -> bool:
    return not name.startswith((WRITE, READ, HALF_LOAD))


def _figure(name: str, run: Run) -> float:
    return run["rate" if _is_rate(name) else "p99" if name == HALF_LOAD else "p50"]


def _draw(path: Path, rates: dict[str, dict[str, float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.5), layout="constrained")
    for axes, (workload, by_system) in zip(
        figure.subplots(1, len(rates), sharex=True, sharey=True), rates.items(), strict=True
    ):
        colours = ["#1f6feb" if system == "toolfleet" else "#afb8c1" for system in by_system]
        bars = axes.barh(list(by_system), list(by_system.values()), color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=workload, xlabel="calls a second", xticks=[], xmargin=0.2, ylim=(len(by_system) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
