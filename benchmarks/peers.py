"""toolfleet beside Celery, Taskiq, Dramatiq and DBOS, in turn, for several rounds."""

from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.bench import Bench
from tests.support.servers import PostgreSQL, Redis

SYSTEMS = {"toolfleet": "toolfleet", "taskiq": "Taskiq", "dramatiq": "Dramatiq", "celery": "Celery", "dbos": "DBOS"}
WORKLOADS = {
    "4,000 turns of 1 call": {"turns": 4000, "width": 1, "wait": 0},
    "500 turns of 8 calls": {"turns": 500, "width": 8, "wait": 0},
    "500 turns of 8 calls of 200 ms": {"turns": 500, "width": 8, "wait": 0.2},
}
ROUND_TRIP = "round trip"


def compare(rounds: int, systems: list[str], chart: Path | None) -> None:
    runs = defaultdict(list)
    with PostgreSQL() as postgresql, Redis() as broker:
        for number in range(rounds):
            # Each round starts with another system, so that none always follows the same one.
            for system in systems[number % len(systems) :] + systems[: number % len(systems)]:
                for waits in (False, True):
                    with Bench(system, postgresql, broker, waits) as bench:
                        if not waits:
                            runs[system, ROUND_TRIP].append(bench.measure(calls=200))
                        for name, workload in WORKLOADS.items():
                            if bool(workload["wait"]) == waits:
                                runs[system, name].append(bench.measure(**workload))
                print(
                    f"round {number + 1}, {system}:",
                    *(f"{runs[system, name][-1]['rate']:.0f}" for name in WORKLOADS),
                    flush=True,
                )

    def middle(system: str, workload: str, figure: str) -> float:
        return median(run[figure] for run in runs[system, workload])

    def rate(system: str, workload: str) -> str:
        rates = [run["rate"] for run in runs[system, workload]]
        return f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"

    print("\n| Calls/s: median (range) |", *(f"{name} |" for name in WORKLOADS), "Round trip p50, p99 |")
    for system in systems:
        trip = f"{middle(system, ROUND_TRIP, 'p50'):.1f} ms, {middle(system, ROUND_TRIP, 'p99'):.1f} ms"
        print(f"| {SYSTEMS[system]} |", *(f"{rate(system, name)} |" for name in WORKLOADS), f"{trip} |")
    if "toolfleet" in systems and (peers := [system for system in systems if system != "toolfleet"]):
        ratios = [middle("toolfleet", name, "rate") / max(middle(p, name, "rate") for p in peers) for name in WORKLOADS]
        ratios.append(middle("toolfleet", ROUND_TRIP, "p50") / min(middle(p, ROUND_TRIP, "p50") for p in peers))
        print("| toolfleet over the fastest peer |", *(f"{ratio:.2f} |" for ratio in ratios))
    parts = ("producer", "worker", "postgresql", "redis")
    print("\n| CPU, microseconds a call |", *(f"{part} |" for part in parts))
    for system in systems:
        for name in WORKLOADS:
            print(f"| {SYSTEMS[system]}, {name} |", *(f"{middle(system, name, part):.0f} |" for part in parts))
    if chart:
        _draw(
            chart, {name: {SYSTEMS[system]: middle(system, name, "rate") for system in systems} for name in WORKLOADS}
        )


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
