"""The HTTP server, and the tokens that open it."""

import contextlib
import socket
import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

from toolfleet_contracts import Actor, ConfigurationError
from toolfleet_producers import AsyncClient
from toolfleet_producers.broker import Broker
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
from toolfleet_workers.ledger import encryption, migrations, tokens
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.lifecycle.reports import moment
from toolfleet_workers.server import message_schemas

app = typer.Typer()
tokens_app = typer.Typer(help="Create, list and revoke the tokens for `toolfleet serve`.", no_args_is_help=True)
app.add_typer(tokens_app, name="tokens")

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]
LOOPBACK = "127.0.0.1"

_LEDGER_PATIENCE = 30


@app.command()
def serve(
    app: OptionalApp = None,
    name: FleetName = None,
    host: Annotated[str, typer.Option(help="The address to listen on. Beyond loopback, put TLS in front.")] = LOOPBACK,
    port: Port = 8000,
    log_level: Literal["debug", "info", "warning", "error"] = "info",
) -> None:
    """Serve the HTTP API, MCP and the approvers' console. Workers run the calls; this holds no state."""
    require_extra()
    from toolfleet_workers.server.access import Backend
    from toolfleet_workers.server.app import run

    common.start_logging(log_level)
    fleet = fleet_without_tools(app, name)
    settings = fleet.settings()
    client = AsyncClient.on(Broker.shared(fleet.name, settings.broker_url, settings.keyring), settings)
    with contextlib.ExitStack() as stack:
        stack.callback(client.close_now)
        database = stack.enter_context(contextlib.closing(Database(settings.database_url, _LEDGER_PATIENCE)))
        migrations.require_current(database)
        encryption.use_keys(database, fleet.name, settings.keyring)
        listener = stack.enter_context(listen(host, port))
        err.print(f"Serving the fleet {fleet.name} at {url_of(listener)}", soft_wrap=True)
        run(Backend(fleet.registry, settings, database, client), listener)


def require_extra(*more: str) -> None:
    if not all(map(find_spec, ("fastapi", "jinja2", "python_multipart", "uvicorn", *more))):
        raise ConfigurationError('The server needs an extra. In your clone of toolfleet, run: pip install ".[serve]"')


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigurationError(f"Cannot listen on port {port} of {host}: {error.strerror}.") from None
    # Connections inherit this. Without it, each response's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@tokens_app.command()
def create(
    holder: Annotated[str, typer.Argument(help="A service's name, or the id that this person has as an actor.")],
    purpose: Annotated[
        Purpose,
        typer.Option(
            help="Submit turns; approve, deny and resolve calls; only view; or call tools at /mcp as the holder."
        ),
    ],
    app: OptionalApp = None,
    name: FleetName = None,
    tenant: Annotated[list[str] | None, typer.Option(help="A tenant that it is for; repeat it for more.")] = None,
    all_tenants: Annotated[bool, typer.Option("--all-tenants", help="For every tenant, present and future.")] = False,
    role: Annotated[list[str] | None, typer.Option(help="A role of the holder's; repeat it for more.")] = None,
    days: Annotated[int | None, typer.Option(min=1, max=36500, help="Its life. By default, until revoked.")] = None,
    ledger: Ledger = None,
) -> None:
    """Print a new token. It is shown only this once."""
    if purpose is Purpose.MCP and (all_tenants or len(tenant or ()) != 1):
        raise ConfigurationError("--purpose mcp takes exactly one --tenant, because the token names one actor.")
    if bool(tenant) == all_tenants:
        raise ConfigurationError("Give either --tenant, once or more, or --all-tenants.")
    if role and purpose not in (Purpose.APPROVE, Purpose.MCP):
        raise ConfigurationError(
            "--role is for --purpose approve or mcp. A token that submits names each actor's roles."
        )
    try:
        Actor(tenant="-", id=holder, roles=frozenset([*(tenant or ()), *(role or ())]))
    except ValueError:
        raise ConfigurationError(
            "A holder, tenant or role is 1 to 256 characters, with no control character."
        ) from None
    fleet = fleet_without_tools(app, name)
    with open_ledger(fleet, ledger) as database, database.transaction() as tx:
        token, secret = tokens.issue(tx, fleet.name, holder, purpose, tenant or None, role or (), days and days * 86400)
    print(secret)
    err.print(f"It is not shown again. To revoke it: toolfleet tokens revoke {token.id}", soft_wrap=True)


@tokens_app.command("list")
def list_tokens(
    app: OptionalApp = None, name: FleetName = None, ledger: Ledger = None, as_json: AsJson = False
) -> None:
    """Show the fleet's tokens, oldest first, without their secrets."""
    fleet = fleet_without_tools(app, name)
    with open_ledger(fleet, ledger) as database, database.direct() as tx:
        found = tokens.listing(tx, fleet.name)
    listing = common.table("id", "holder", "purpose", "tenants", "roles", "created", "state")
    listing.columns[0].no_wrap = True
    for token in found:
        if as_json:
            times = {name: at and moment(at).isoformat() for name, at in asdict(token).items() if name.endswith("_at")}
            print_json(asdict(token) | times)
        tenants = "(all)" if token.tenants is None else ", ".join(token.tenants)
        cells = (token.id, token.holder, token.purpose, tenants, ", ".join(token.roles))
        listing.add_row(*map(plain, cells), f"{moment(token.created_at):%Y-%m-%d}", _state(token))
    if not as_json:
        out.print(listing if found else "There are no tokens.")


def _state(token: tokens.Token) -> str:
    if token.revoked_at:
        return "revoked"
    if token.expires_at is None:
        return "valid"
    return f"valid until {moment(token.expires_at):%Y-%m-%d}" if token.expires_at > time.time() else "expired"


@tokens_app.command()
def revoke(
    id: Annotated[str, typer.Argument(help="As `toolfleet tokens list` shows it.")],
    app: OptionalApp = None,
    name: FleetName = None,
    ledger: Ledger = None,
) -> None:
    """End a token, and the console sessions that were opened with it, on every server at once."""
    fleet = fleet_without_tools(app, name)
    with open_ledger(fleet, ledger) as database, database.transaction() as tx:
        tokens.revoke(tx, fleet.name, id)
    out.print(f"The token {id} is revoked.")


@app.command()
def schemas(folder: Annotated[Path, typer.Argument(file_okay=False, help="Where to write them.")]) -> None:
    """Write the JSON Schemas of the messages on the broker."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in message_schemas.files().items():
            (folder / name).write_text(text, encoding="utf-8")
            out.print(plain(folder / name), soft_wrap=True)
    except OSError as error:
        raise ConfigurationError(f"Cannot write to {folder}: {error.strerror}.") from None
