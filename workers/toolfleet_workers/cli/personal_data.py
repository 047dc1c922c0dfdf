"""The commands that erase, export and purge what the ledger has."""

import os
from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from toolfleet_contracts import ConfigurationError
from toolfleet_workers.cli import common
from toolfleet_workers.cli.common import Exit, FleetName, Ledger, OptionalApp, out, plain, print_json
from toolfleet_workers.cli.controls import ActorId, AsJson, Person, Reason, Tenant, label, operator
from toolfleet_workers.ledger.subjects import Subject
from toolfleet_workers.maintenance.cleaner import clean
from toolfleet_workers.service.personal_data import Erasure, PersonalData

Conversation = Annotated[str | None, typer.Option(callback=label, help="With --tenant: only this conversation.")]


def erase(
    tenant: Annotated[str, typer.Option(callback=label, help="With no other option, the whole of this tenant.")],
    actor: ActorId = None,
    conversation: Conversation = None,
    yes: Annotated[bool, typer.Option("--yes", help="Erase for good. Without it, the turns are only counted.")] = False,
    reason: Reason = "",
    person: Person = None,
    app: OptionalApp = None,
    name: FleetName = None,
    ledger: Ledger = None,
    as_json: AsJson = False,
) -> None:
    """Erase a person, a conversation or a tenant. Their turns and used keys still never run again."""
    fleet = common.fleet_without_tools(app, name)
    with common.open_ledger(fleet, ledger) as database:
        data = PersonalData(database, fleet.registry, fleet.settings(), operator(person))
        done = data.erase(Subject(tenant, actor, conversation), reason, dry_run=not yes)
    if as_json:
        print_json(asdict(done))
    else:
        _show(done, "Erased" if yes else "This would erase")
    if not yes:
        common.complain("Nothing has been erased. That cannot be undone, so it takes --yes.")
        raise typer.Exit(Exit.USAGE)


def _show(done: Erasure, verb: str) -> None:
    decisions = f", and their name from {done.decisions:,} turns of other people" if done.decisions else ""
    out.print(f"{verb} {done.turns:,} turns{decisions}.", soft_wrap=True)
    left = {
        "turns have calls that have not ended. Workers erase each once its calls have": done.open_turns,
        "turns are still owed to a listener or a reply queue, or wait for workers of 0.1.0 to stop. "
        "Workers erase them after that": done.undelivered_turns,
        "switches in force name them. Lift those, and erase again": done.switches,
        "tokens that name them also cover other tenants, and stay": done.tokens,
    }
    for what, count in left.items():
        if count:
            out.print(f"Left: {count:,} {what}.", soft_wrap=True)
    for call in done.open_calls:
        out.print(plain(f"  {call['ref']}  {call['state']:16}  {call['tool']}"), soft_wrap=True)


def export(
    tenant: Tenant = None,
    actor: ActorId = None,
    conversation: Conversation = None,
    days: Annotated[float | None, typer.Option(min=0, help="Only turns that ended at least this long ago.")] = None,
    person: Person = None,
    app: OptionalApp = None,
    name: FleetName = None,
    ledger: Ledger = None,
) -> None:
    """Print calls as JSON lines, oldest first, each with its whole output and its audit trail."""
    fleet = common.fleet_without_tools(app, name)
    with common.open_ledger(fleet, ledger) as database:
        data = PersonalData(database, fleet.registry, fleet.settings(), operator(person))
        for call in data.export(Subject(tenant, actor, conversation), days):
            print_json(call)


def purge(
    app: OptionalApp = None,
    name: FleetName = None,
    days: Annotated[float | None, typer.Option(min=0, help="By default TOOLFLEET_RETENTION_DAYS.")] = None,
    audit_days: Annotated[
        float | None, typer.Option(min=0, help="Delete turns this old. By default TOOLFLEET_AUDIT_DAYS, or never.")
    ] = None,
    ledger: Ledger = None,
) -> None:
    """Erase the payloads of turns that ended long ago, and delete the oldest turns. Workers do this by themselves."""
    if name and days is None and "TOOLFLEET_RETENTION_DAYS" not in os.environ:
        raise ConfigurationError(
            "With --fleet, give --days: the application may keep payloads longer than the default."
        )
    fleet, totals = common.fleet_without_tools(app, name), Counter[str]()
    settings = fleet.settings()
    days = settings.retention_days if days is None else days
    if audit_days is not None and audit_days < days:
        raise ConfigurationError(
            f"Payloads are kept for {days:g} days, so --audit-days may not be less. Give --days too."
        )
    audit_days = settings.audit_days if audit_days is None else audit_days
    with common.open_ledger(fleet, ledger) as database:
        for chore, count in clean(database, fleet.name, days, audit_days):
            totals[chore] += count
        (database.scrub if totals["erased"] else database.wipe_log)()
    out.print(f"Purged the payloads of {totals['purged']:,} turns.")
    if audit_days is not None:
        out.print(f"Deleted {totals['deleted']:,} turns, which still never run again.")
