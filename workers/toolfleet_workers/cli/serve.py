"""The HTTP server, and the schemas of the broker's messages."""

import contextlib
import socket
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

from toolfleet_contracts import ConfigurationError
from toolfleet_producers import AsyncClient
from toolfleet_producers.broker import Broker
from toolfleet_workers.cli import common
from toolfleet_workers.cli.common import (
    FleetName,
    OptionalApp,
    err,
    fleet_without_tools,
    out,
    plain,
)
from toolfleet_workers.ledger import encryption, migrations
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.server import message_schemas

app = typer.Typer()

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
