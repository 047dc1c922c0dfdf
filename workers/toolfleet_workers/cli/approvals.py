"""The decisions that people make: approvals, and outcomes that stayed unknown."""

import json
from pathlib import Path
from typing import Annotated

import typer

from toolfleet_contracts import Actor, CallView, ConfigurationError
from toolfleet_workers.cli.common import App, AsJson, Ledger, fields, load_fleet, open_ledger, out, plain, print_json
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.ledger import audit
from toolfleet_workers.lifecycle import approval
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.scheduling.operations import carry_out, on_call
from toolfleet_workers.server.resolving import CallChange, decision, resolution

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
def list_approvals(app: App, tenant: str | None = None, ledger: Ledger = None, as_json: AsJson = False) -> None:
    """Show each waiting call with its whole arguments and its preview, oldest first."""
    fleet, count = load_fleet(app), 0
    with open_ledger(fleet, ledger) as database, database.direct() as tx:
        for count, found in enumerate(audit.awaiting_approval(tx, fleet.name, tenant), 1):  # noqa: B007
            call = view_of(*found)
            if as_json:
                print_json(call.to_dict())
                continue
            expires = call.approval_expires_at
            roles = approval.required_roles(found[1].policy, fleet.options_of(call.tool))
            out.print(
                fields(
                    ref=call.ref,
                    tool=call.tool,
                    asked_by=f"{call.actor.id} of {call.actor.tenant}",
                    arguments=call.arguments_json,
                    preview=call.preview,
                    approvers="; and ".join(map(", ".join, roles)),
                    expires=expires and f"{expires:%Y-%m-%d %H:%M:%S} UTC",
                ),
                "",
            )
    if not count and not as_json:
        out.print("Nothing awaits approval.")


@app.command()
def approve(app: App, ref: Ref, person: Person, role: Roles = None, reason: Reason = "", ledger: Ledger = None) -> None:
    """Let a call run."""
    fleet = load_fleet(app)
    _change(fleet, ledger, ref, decision(fleet, person, _roles(role), True, reason))


@app.command()
def deny(app: App, ref: Ref, person: Person, role: Roles = None, reason: Reason = "", ledger: Ledger = None) -> None:
    """Refuse a call."""
    fleet = load_fleet(app)
    _change(fleet, ledger, ref, decision(fleet, person, _roles(role), False, reason))


def resolve(
    app: App,
    ref: Ref,
    person: Person,
    role: Roles = None,
    succeeded: Annotated[bool, typer.Option("--succeeded", help="The effect is there upstream.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="It is not, and can no longer arrive.")] = False,
    output: Annotated[str | None, typer.Option(help="With --succeeded: JSON for the model to see.")] = None,
    note: Annotated[str, typer.Option(help="How you know, for the audit trail.")] = "",
    ledger: Ledger = None,
) -> None:
    """Settle an unknown call or undo, once you have looked upstream. --failed lets the action be tried again."""
    if succeeded == failed or (output and failed):
        raise ConfigurationError("Give either --succeeded, with or without --output, or --failed.")
    try:
        value = None if output is None else json.loads(output)
    except ValueError as error:
        raise ConfigurationError(f"--output is not JSON: {error}") from None
    fleet = load_fleet(app)
    _change(fleet, ledger, ref, resolution(fleet, fleet.settings(), person, _roles(role), succeeded, value, note))


def _roles(roles: list[str] | None) -> list[str]:
    return list(map(_person, roles or ()))


def _change(fleet: Fleet, ledger: Path | None, ref: str, change: CallChange) -> None:
    def told(call: CallView) -> str:
        return f"The call {call.ref} to {call.tool} is {call.state}."

    with open_ledger(fleet, ledger) as database:
        out.print(plain(carry_out(database, fleet, fleet.settings(), on_call(ref, None, change, told))), soft_wrap=True)
