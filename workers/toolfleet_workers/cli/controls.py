"""The commands that steer a running fleet: switches, limits and cancelling."""

import contextlib
import getpass
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from toolfleet_contracts import Actor, ConfigurationError
from toolfleet_workers.cli import common
from toolfleet_workers.cli.common import FleetName, Ledger, OptionalApp, out, plain, print_json
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.operating import Operations, Switch

app = typer.Typer()


def label(value: str | None) -> str | None:
    """An empty value, as from a shell variable that is not set, must not mean all."""
    try:
        return None if value is None else Actor(tenant="-", id=value).id
    except ValueError:
        raise typer.BadParameter("it takes 1 to 256 characters, none of them a control character") from None


Tenant = Annotated[str | None, typer.Option(callback=label, help="Only this tenant's calls.")]
ActorId = Annotated[str | None, typer.Option(callback=label, help="With --tenant: only this actor's calls.")]
Person = Annotated[str | None, typer.Option("--as", callback=label, help="For the audit trail. By default your login.")]
Reason = Annotated[str, typer.Option(help="For the audit trail.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@contextlib.contextmanager
def _operating(app: str | None, name: str | None, ledger: Path | None, person: str | None) -> Iterator[Operations]:
    fleet = common.fleet_without_tools(app, name)
    with common.open_ledger(fleet, ledger) as database:
        yield Operations(database, fleet.registry, fleet.settings(), operator(person))


def operator(person: str | None) -> Caller:
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        person = person or getpass.getuser()
    return Caller.operating(person or "operator")


def _switch_command(action: Switch) -> Callable[..., None]:
    def command(
        tool: Annotated[str | None, typer.Argument(callback=label, help="By default every tool.")] = None,
        tenant: Tenant = None,
        actor: ActorId = None,
        reason: Reason = "",
        person: Person = None,
        app: OptionalApp = None,
        name: FleetName = None,
        ledger: Ledger = None,
    ) -> None:
        with _operating(app, name, ledger, person) as operations:
            operations.switch(action, tool, tenant, actor, reason)
            _show_switches(operations.switches())

    return command


_HELP: dict[Switch, str] = {
    "pause": "Make calls wait. Those that run are left to finish.",
    "resume": "Lift a pause.",
    "disable": "Refuse calls, also those that wait, and hide the tool from models.",
    "enable": "Lift a disable.",
}
for _action, _help in _HELP.items():
    app.command(_action, help=_help)(_switch_command(_action))


@app.command()
def limits(
    limit: Annotated[str | None, typer.Argument(help="The limit to change.")] = None,
    rate: Annotated[str | None, typer.Option(help="A new rate, such as 5/s.")] = None,
    concurrency: Annotated[int | None, typer.Option(min=1, max=1_000_000, help="A new concurrency.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to what the code says.")] = False,
    lift: Annotated[bool, typer.Option("--lift", help="End an upstream's pause, and close the breaker.")] = False,
    reason: Reason = "",
    person: Person = None,
    app: OptionalApp = None,
    name: FleetName = None,
    ledger: Ledger = None,
    as_json: AsJson = False,
) -> None:
    """Show the use of limits and budgets, the switches and their history; or change a limit."""
    changes = bool(rate or concurrency)
    if bool(limit) != (changes or reset or lift) or (changes and reset):
        raise ConfigurationError("To change a limit, name it, with --rate or --concurrency, or --reset, or --lift.")
    with _operating(app, name, ledger, person) as operations:
        if limit and (changes or reset):
            operations.change_limit(limit, rate, concurrency, reason)
        if limit and lift:
            operations.lift(limit, reason)
        report = operations.limits() | {
            "switches": operations.switches(),
            "history": operations.history(100 if as_json else 10),
        }
    if as_json:
        print_json(report)
    else:
        _show_limits(report)


@app.command()
def cancel(
    tool: Annotated[str | None, typer.Option(callback=label, help="Only calls to this tool.")] = None,
    tenant: Tenant = None,
    actor: ActorId = None,
    conversation: Annotated[str | None, typer.Option(callback=label, help="With --tenant: only this one.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Cancel them. Without this they are only counted.")] = False,
    reason: Reason = "",
    person: Person = None,
    app: OptionalApp = None,
    name: FleetName = None,
    ledger: Ledger = None,
) -> None:
    """Cancel the calls that have not started."""
    with _operating(app, name, ledger, person) as operations:
        count = operations.cancel_waiting(tool, tenant, actor, conversation, not yes, reason)
    out.print(f"Cancelled {count:,} calls." if yes else f"{count:,} calls wait. To cancel them, add --yes.")


def _show_limits(report: dict[str, Any]) -> None:
    rows: list[Any] = [
        (
            f"{name} (changed)" if m["changed"] else name,
            m["rate"],
            m["concurrency"],
            ", ".join(m["per"]),
            m["slots"],
            m["held"],
            (m["paused_for"] and f"{m['paused_for']:.0f} s") or "",
            m["breakers_open"] or "",
        )
        for name, m in report["limits"].items()
    ]
    _show(("limit", "rate", "concurrency", "per", "slots used", "calls held", "paused", "breakers open"), rows)
    fields = ("limit", "counts", "spent", "most_spent", "used_up", "renews_at")
    rows = [(name, *map(budget.get, fields)) for name, budget in report["budgets"].items()]
    _show(("budget", *(field.replace("_", " ") for field in fields)), rows)
    _show_switches(report["switches"])
    told = [
        (each.pop("at")[:19], each.pop("by"), each.pop("action"), ", ".join(f"{k}={v}" for k, v in each.items()))
        for each in report["history"]
    ]
    _show(("time (UTC)", "by", "action", "detail"), told)


def _show_switches(switches: list[dict[str, Any]]) -> None:
    rows = [(each["kind"], *(each[name] or "(all)" for name in ("tool", "tenant", "actor"))) for each in switches]
    _show(("in force", "tool", "tenant", "actor"), rows)
    if not rows:
        out.print("Nothing is paused or disabled.")


def _show(columns: tuple[str, ...], rows: list[Any]) -> None:
    listing = common.table(*columns)
    for row in rows:
        listing.add_row(*map(plain, row))
    if rows:
        out.print(listing, "")
