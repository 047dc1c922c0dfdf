"""`toolfleet status`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from toolfleet_producers.broker import Broker
from toolfleet_workers.cli.common import (
    FleetName,
    Ledger,
    OptionalApp,
    fleet_without_tools,
    open_ledger,
    out,
    plain,
    print_json,
    table,
)
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.ledger import audit, controls, leases
from toolfleet_workers.ledger import status as ledger_status
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.telemetry.servers import intake_length
from toolfleet_workers.tools.catalog import Listing


def status(
    app: OptionalApp = None,
    name: FleetName = None,
    ledger: Ledger = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the workers, the queues, the limits, and what needs a person."""
    fleet = fleet_without_tools(app, name)
    with open_ledger(fleet, ledger) as database, database.direct() as tx:
        report = _gather(tx, fleet)
    if not ledger and (url := fleet.settings().broker_url):
        broker = Broker.shared(fleet.name, url)
        try:
            report["intake"] = intake_length(broker)
        except Exception:
            report["broker_away"] = True
    if as_json:
        print_json(report)
    else:
        _show(report)


def _gather(tx: Tx, fleet: Fleet) -> dict[str, Any]:
    found = ledger_status.read(tx, fleet.name)
    changes = {each.subject: each for each in controls.in_force(tx, fleet.name) if each.kind == "limit"}
    catalog, limits = fleet.registry.catalog, {}
    tools = catalog.tools | {name: Listing.of(tool) for name, tool in fleet.tools.items()}
    for name, limit in {name: limit for tool in tools.values() for name, limit in tool.limits.items()}.items():
        limits[name] = {
            **limit,
            **{what: value for what in ("rate", "concurrency") if (value := getattr(changes.get(name), what, None))},
            **ledger_status.limit_use(tx, fleet.name, name)._asdict(),
            "held": sum(found.held.get(each, 0) for each, tool in tools.items() if name in tool.limits),
        }
    queues = {*(tool.queue for tool in tools.values()), *found.queues}
    served = {tool for peer in leases.peers(tx, fleet.name) for tool in peer.tools}
    return {
        "fleet": fleet.name,
        "workers": [worker._asdict() for worker in found.workers],
        "queues": {name: asdict(found.queue(name)) for name in sorted(queues)},
        "limits": limits,
        "pending_approval": {tool: waiting._asdict() for tool, waiting in found.approvals.items()},
        "unknown": {tool: waiting._asdict() for tool, waiting in found.unknown.items()},
        "pending": {tool: waiting._asdict() for tool, waiting in found.pending.items()},
        "undelivered": ledger_status.undelivered(tx, fleet.name),
        "set_aside": audit.count_dead_letters(tx, fleet.name),
        "differing_tools": catalog.conflicts,
        "tools_without_workers": sorted(catalog.tools.keys() - served),
        "switches": [each._asdict() for each in controls.in_force(tx, fleet.name) if each.kind != "limit"],
        "breakers_open": ledger_status.open_breakers(tx, fleet.name),
        "intake": None,
        "broker_away": False,
    }


def _show(report: dict[str, Any]) -> None:
    workers = [
        (w["name"], w["state"], ", ".join(w["queues"]), f"{w['running']}/{w['concurrency']}", _span(w["age"]))
        for w in report["workers"]
    ]
    _section(("worker", "state", "queues", "slots", "up for"), workers, "No worker is running.")
    queues = [
        (name, q["workers"], q["running"], q["ready"], _span(q["age"]), q["held"], q["later"])
        for name, q in report["queues"].items()
    ]
    _section(("queue", "workers", "running", "ready", "oldest", "held", "later"), queues, "The fleet has no tools.")
    limits = [
        (name, m["rate"], m["concurrency"], ", ".join(m["per"]), m["slots"], m["held"], _span(m["paused_for"]))
        for name, m in report["limits"].items()
    ]
    if limits:
        _section(("limit", "rate", "concurrency", "per", "slots used", "calls held", "paused"), limits, "")
    if report["workers"] and (idle := report["tools_without_workers"]):
        out.print(
            plain(f"No worker has these tools, so their calls wait: {', '.join(idle)}. See toolfleet retire."), ""
        )
    if pending := [(tool, each["calls"], _span(each["age"])) for tool, each in report["pending"].items()]:
        _section(("pending", "count", "oldest"), pending, "")
    _section(("needs a person", "count", "oldest", "next"), _chores(report), "Nothing needs a person.")


def _chores(report: dict[str, Any]) -> list[tuple[object, ...]]:
    chores: list[tuple[object, ...]] = []
    for key, what, command in (
        ("unknown", "unknown outcome", "toolfleet calls --state unknown"),
        ("pending_approval", "approval", "toolfleet approvals list"),
    ):
        chores += [(f"{what}: {tool}", w["calls"], _span(w["age"]), command) for tool, w in report[key].items()]
    for name, queue in report["queues"].items():
        if not queue["workers"] and (count := queue["ready"] + queue["held"]):
            chores.append((f"no worker: {name}", count, _span(queue["age"]), f"toolfleet worker --queue {name}"))
    for each in report["switches"]:
        chores.append((f"{each['kind']}d: {each['subject'] or 'every tool'}", "", "", "toolfleet limits"))
    chores += [
        (f"breaker open: {name}", count, "", "toolfleet limits") for name, count in report["breakers_open"].items()
    ]
    if tools := report["differing_tools"]:
        chores.append((f"workers differ in: {tools}", "", "", "toolfleet doctor"))
    if report["broker_away"]:
        chores.append(("the broker does not answer", "", "", "toolfleet doctor"))
    elif report["intake"] and not any(worker["state"] == "up" for worker in report["workers"]):
        chores.append(("messages that no worker has read", report["intake"], "", "toolfleet worker"))
    for kind, count in report["undelivered"].items():
        chores.append((f"undelivered notices: {kind}", count, "", "check the listener or the reply queue's reader"))
    for reason, count in report["set_aside"].items():
        chores.append((f"set aside: {reason}", count, "", "see the table toolfleet_bad_messages"))
    return chores


def _section(columns: tuple[str, ...], rows: list[Any], otherwise: str) -> None:
    listing = table(*columns)
    for row in rows:
        listing.add_row(*map(plain, row))
    out.print(listing if rows else otherwise)
    out.print()


def _span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds else ""
