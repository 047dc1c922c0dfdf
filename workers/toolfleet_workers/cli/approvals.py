"""The decisions that people make: approvals, and outcomes that stayed unknown."""

import json
from pathlib import Path
from typing import Annotated

import typer

from toolfleet_contracts import Actor, CallView, ConfigurationError
from toolfleet_workers.cli.common import (
    AsJson,
    FleetName,
    Ledger,
    OptionalApp,
    fields,
    fleet_without_tools,
    open_ledger,
    out,
    plain,
    print_json,
)
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.lifecycle import approval
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.scheduling.operations import Change
from toolfleet_workers.service import commands
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.queries import Queries, all_pages

app = typer.Typer(help="List, approve and deny the calls that wait for a person.", no_args_is_help=True)

Ref = Annotated[str, typer.Argument(help="The call's ref.")]


def _person(name: str) -> str:
    try:
        return Actor(tenant="-", id=name).id
    except ValueError:
        raise typer.BadParameter("an id is 1 to 256 characters, none of them a control character") from None


Person = Annotated[str, typer.Option("--as", callback=_person, help="Your id, for the audit trail.")]
Roles = Annotated[list[str] | None, typer.Option("--role", help="A role that you hold; repeat it for more.")]
Reason = Annotated[str, typer.Option(help="Kept in the audit trail. The model is shown the reason for a denial.")]


@app.command("list")
def list_approvals(
    app: OptionalApp = None,
    name: FleetName = None,
    tenant: str | None = None,
    ledger: Ledger = None,
    as_json: AsJson = False,
) -> None:
    """Show each waiting call with its whole arguments and its preview, oldest first."""
    fleet, count = fleet_without_tools(app, name), 0
    with open_ledger(fleet, ledger) as database:
        queries = Queries(database, fleet.registry, Caller.operator())
        for found in all_pages(lambda after: queries.inbox(after, 200, tenant)):
            call, count = view_of(*found), count + 1
            if as_json:
                print_json(call.to_dict())
                continue
            expires = call.approval_expires_at
            roles = approval.required_roles(found[1].policy, fleet.registry.options_of(call.tool))
            out.print(
                fields(
                    ref=call.ref,
                    tool=call.tool,
                    asked_by=f"{call.actor.id} of {call.actor.tenant}",
                    arguments=call.arguments_json,
                    version=call.version or None,
                    preview=call.preview,
                    approved_by=", ".join(call.approved_by) or None,
                    approvers="; and ".join(map(", ".join, roles)),
                    expires=expires and f"{expires:%Y-%m-%d %H:%M:%S} UTC",
                ),
                "",
            )
    if not count and not as_json:
        out.print("Nothing awaits approval.")


@app.command()
def approve(
    ref: Ref,
    person: Person,
    app: OptionalApp = None,
    name: FleetName = None,
    role: Roles = None,
    reason: Reason = "",
    version: Annotated[int, typer.Option(help="For a call that has been edited: the version that you read.")] = 0,
    ledger: Ledger = None,
) -> None:
    """Let a call run."""
    _run(fleet_without_tools(app, name), ledger, commands.decide(_caller(person, role), ref, True, reason, version))


@app.command()
def deny(
    ref: Ref,
    person: Person,
    app: OptionalApp = None,
    name: FleetName = None,
    role: Roles = None,
    reason: Reason = "",
    ledger: Ledger = None,
) -> None:
    """Refuse a call."""
    _run(fleet_without_tools(app, name), ledger, commands.decide(_caller(person, role), ref, False, reason))


def resolve(
    ref: Ref,
    person: Person,
    app: OptionalApp = None,
    name: FleetName = None,
    role: Roles = None,
    succeeded: Annotated[bool, typer.Option("--succeeded", help="The effect is there upstream.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="It is not, and can no longer arrive.")] = False,
    output: Annotated[str | None, typer.Option(help="With --succeeded: JSON for the model to see.")] = None,
    note: Annotated[str, typer.Option(help="How you know, for the audit trail.")] = "",
    contradiction: Annotated[bool, typer.Option("--contradiction", help="Settle a contradicted result.")] = False,
    ledger: Ledger = None,
) -> None:
    """Settle an unknown call or undo, once you have looked upstream. --failed lets the action be tried again."""
    if succeeded == failed or (output and failed):
        raise ConfigurationError("Give either --succeeded, with or without --output, or --failed.")
    try:
        value = None if output is None else json.loads(output)
    except ValueError as error:
        raise ConfigurationError(f"--output is not JSON: {error}") from None
    resolution = commands.resolve(_caller(person, role), ref, succeeded, value, note, contradiction)
    _run(fleet_without_tools(app, name), ledger, resolution)


def _caller(person: str, roles: list[str] | None) -> Caller:
    return Caller.operator(person, list(map(_person, roles or ())))


def _run(fleet: Fleet, ledger: Path | None, command: Change[CallView]) -> None:
    with open_ledger(fleet, ledger) as database:
        call = commands.run_outside_worker(database, fleet.registry, fleet.settings(), command)
    out.print(plain(f"The call {call.ref} to {call.tool} is {call.state}."), soft_wrap=True)
    if call.result and call.result.contradicted:
        out.print("Its result has been contradicted since. Check upstream, and resolve it with --contradiction.")
    elif call.result and call.result.undo:
        out.print(f"Its undo is {call.result.undo}.")
    elif call.waiting and call.waiting.reason != "worker":
        out.print(f"It waits for: {call.waiting.reason.replace('_', ' ')}.")
