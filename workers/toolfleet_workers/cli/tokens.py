"""The tokens that open the HTTP server."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from toolfleet_contracts import Actor, ConfigurationError
from toolfleet_workers.cli import common
from toolfleet_workers.cli.common import (
    AsJson,
    FleetName,
    Ledger,
    OptionalApp,
    err,
    fleet_without_tools,
    open_ledger,
    out,
    plain,
    print_json,
)
from toolfleet_workers.cli.controls import Person, operator
from toolfleet_workers.ledger import controls, tokens
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.lifecycle.reports import moment
from toolfleet_workers.tools.limit import interval_of

app = typer.Typer(help="Create, list and revoke the tokens for `toolfleet serve`.", no_args_is_help=True)


@app.command()
def create(
    holder: Annotated[str, typer.Argument(help="A service's name, or the id that this person has as an actor.")],
    purpose: Annotated[
        Purpose,
        typer.Option(
            help="Submit turns; approve, deny and resolve calls; only view; call tools at /mcp as the holder; "
            "use switches and limits; or erase and export people's data."
        ),
    ],
    app: OptionalApp = None,
    name: FleetName = None,
    tenant: Annotated[list[str] | None, typer.Option(help="A tenant that it is for; repeat it for more.")] = None,
    all_tenants: Annotated[bool, typer.Option("--all-tenants", help="For every tenant, present and future.")] = False,
    role: Annotated[list[str] | None, typer.Option(help="A role of the holder's; repeat it for more.")] = None,
    actor_role: Annotated[
        list[str] | None,
        typer.Option(help="With --purpose submit: a role that it may claim for actors; repeat it. By default, any."),
    ] = None,
    no_actor_roles: Annotated[
        bool, typer.Option("--no-actor-roles", help="With --purpose submit: it may claim no role for actors.")
    ] = False,
    rate: Annotated[str | None, typer.Option(help="How many requests it may make, such as 20/s or 600/min.")] = None,
    days: Annotated[int | None, typer.Option(min=1, max=36500, help="Its life. By default, until revoked.")] = None,
    person: Person = None,
    ledger: Ledger = None,
) -> None:
    """Print a new token. It is shown only this once."""
    if purpose is Purpose.MCP and (all_tenants or len(tenant or ()) != 1):
        raise ConfigurationError("--purpose mcp takes exactly one --tenant, because the token names one actor.")
    if bool(tenant) == all_tenants:
        raise ConfigurationError("Give either --tenant, once or more, or --all-tenants.")
    if role and purpose not in (Purpose.APPROVE, Purpose.MCP):
        raise ConfigurationError(
            "--role is for --purpose approve or mcp. A token that submits names each actor's roles, "
            "and --actor-role bounds those."
        )
    if (actor_role or no_actor_roles) and (purpose is not Purpose.SUBMIT or (actor_role and no_actor_roles)):
        raise ConfigurationError("Give --actor-role or --no-actor-roles, not both, and only with --purpose submit.")
    try:
        interval_of("1/s" if rate is None else rate)
    except ValueError as error:
        raise ConfigurationError(f"--rate: {error}") from None
    try:
        Actor(tenant="-", id=holder, roles=frozenset([*(tenant or ()), *(role or ()), *(actor_role or ())]))
    except ValueError:
        raise ConfigurationError(
            "A holder, tenant or role is 1 to 256 characters, with no control character."
        ) from None
    fleet = fleet_without_tools(app, name)
    with open_ledger(fleet, ledger) as database, database.transaction() as tx:
        token, secret = tokens.issue(
            tx,
            fleet.name,
            holder,
            purpose,
            tenant or None,
            role or (),
            days and days * 86400,
            by=operator(person).id,
            actor_roles=() if no_actor_roles else actor_role or None,
            rate=rate,
        )
    print(secret)
    err.print(f"It is not shown again. To revoke it: toolfleet tokens revoke {token.id}", soft_wrap=True)


@app.command("list")
def list_tokens(
    app: OptionalApp = None, name: FleetName = None, ledger: Ledger = None, as_json: AsJson = False
) -> None:
    """Show the fleet's tokens, oldest first, without their secrets."""
    fleet = fleet_without_tools(app, name)
    with open_ledger(fleet, ledger) as database, database.direct() as tx:
        found = tokens.listing(tx, fleet.name)
    listing = common.table("id", "holder", "purpose", "tenants", "roles", "rate", "created", "state")
    listing.columns[0].no_wrap = True
    for token in found:
        if as_json:
            times = {name: at and moment(at).isoformat() for name, at in asdict(token).items() if name.endswith("_at")}
            print_json(asdict(token) | times)
        roles = token.actor_roles if token.purpose == Purpose.SUBMIT else token.roles
        cells = (token.id, token.holder, token.purpose, _names(token.tenants), _names(roles), token.rate or "")
        listing.add_row(*map(plain, cells), f"{moment(token.created_at):%Y-%m-%d}", _state(token))
    if not as_json:
        out.print(listing if found else "There are no tokens.")


def _state(token: tokens.Token) -> str:
    if token.revoked_at:
        return "revoked"
    if token.expires_at is None:
        return "valid"
    return f"valid until {moment(token.expires_at):%Y-%m-%d}" if token.expires_at > time.time() else "expired"


@app.command()
def revoke(
    id: Annotated[str, typer.Argument(help="As `toolfleet tokens list` shows it.")],
    app: OptionalApp = None,
    name: FleetName = None,
    person: Person = None,
    ledger: Ledger = None,
) -> None:
    """End a token, and the console sessions that were opened with it, on every server at once."""
    fleet = fleet_without_tools(app, name)
    with open_ledger(fleet, ledger) as database, database.transaction() as tx:
        tokens.revoke(tx, fleet.name, id, by=operator(person).id)
    out.print(f"The token {id} is revoked.")


@app.command()
def history(
    app: OptionalApp = None,
    name: FleetName = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="The most to show.")] = 100,
    ledger: Ledger = None,
    as_json: AsJson = False,
) -> None:
    """Show who has given and revoked tokens, newest first."""
    fleet = fleet_without_tools(app, name)
    with open_ledger(fleet, ledger) as database, database.direct() as tx:
        found = controls.history(tx, fleet.name, limit, of_tokens=True)
    listing = common.table("time (UTC)", "by", "action", "token", "holder", "purpose", "tenants")
    listing.columns[3].no_wrap = True
    for each in found:
        detail = each.detail
        if as_json:
            expiry = {"expires_at": (at := detail.get("expires_at")) and moment(at).isoformat()}
            print_json({"at": moment(each.at).isoformat(), "by": each.person, "action": each.action} | detail | expiry)
        cells = (each.person, each.action, *(detail.get(key, "") for key in ("token", "holder", "purpose")))
        tenants = _names(detail.get("tenants"))
        listing.add_row(f"{moment(each.at):%Y-%m-%d %H:%M:%S}", *map(plain, cells), plain(tenants))
    if not as_json:
        out.print(listing if found else "No token has been given or revoked.")


def _names(names: Sequence[str] | None) -> str:
    return "(all)" if names is None else ", ".join(names)
