"""The subcommands of `toolfleet`, and its exit status."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from toolfleet_contracts import ConfigurationError, FleetError, FleetUnavailable
from toolfleet_workers.cli import (
    approvals,
    audit,
    call,
    demo,
    dev,
    keys,
    mcp,
    operate,
    personal_data,
    run,
    serve,
    tokens,
    worker,
)
from toolfleet_workers.cli.common import Exit, complain
from toolfleet_workers.ledger.database import LedgerUnavailable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(call.call)
app.command()(dev.dev)
app.command()(worker.migrate)
app.command()(worker.worker)
app.command()(run.run)
app.command()(worker.tools)
app.add_typer(approvals.app, name="approvals")
app.command()(approvals.resolve)
app.command()(audit.calls)
app.command()(audit.show)
app.command()(personal_data.purge)
app.command()(personal_data.erase)
app.command()(personal_data.export)
app.add_typer(keys.app, name="keys")
app.add_typer(operate.app)
app.add_typer(serve.app)
app.add_typer(tokens.app, name="tokens")
app.add_typer(mcp.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"toolfleet {version('toolfleet')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run LLM tool calls on a fleet of workers. Start with `toolfleet demo`."""


def run_command() -> None:
    try:
        app()
    except (FleetError, LedgerUnavailable) as error:
        complain(str(error))
        if isinstance(error, FleetUnavailable | LedgerUnavailable):
            sys.exit(Exit.UNAVAILABLE)
        sys.exit(Exit.USAGE if isinstance(error, ConfigurationError) else Exit.REFUSED)
