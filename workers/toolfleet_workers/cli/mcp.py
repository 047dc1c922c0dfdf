"""Serving a fleet over MCP."""

import asyncio
import contextlib
import os
import signal
import sys
from typing import Annotated

import typer

from toolfleet_workers.cli.acting import Roles, actor_of, client_of
from toolfleet_workers.cli.common import App, Exit, Ledger, load_fleet, start_logging
from toolfleet_workers.hosting.signals import shutdown_signals

app = typer.Typer()


@app.command()
def mcp(
    app: App,
    tenant: Annotated[str, typer.Option(help="The actor's tenant.")],
    actor: Annotated[str, typer.Option(help="The id of the actor that every call runs for.")],
    role: Roles = None,
    ledger: Ledger = None,
    conversation: Annotated[str, typer.Option(help="The conversation that the calls are recorded in.")] = "mcp",
    approval_wait: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for a decision before a call is reported as pending.")
    ] = 0,
    tag: Annotated[list[str] | None, typer.Option(help="List only tools with this tag; repeat it for more.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="List only this tool; repeat it for more.")] = None,
    query: Annotated[str | None, typer.Option(help="List only the tools that best match these words.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="List at most this many.")] = None,
) -> None:
    """Serve the tools that one actor may use to an MCP host, on standard input and output.

    Without a broker, the tools run in this process.
    """
    from toolfleet_workers.mcp.serving import serve_stdio, server_for

    start_logging()
    user, fleet, wire = actor_of(tenant, actor, role), load_fleet(app, runs_tools=True), sys.stdout

    async def serve() -> None:
        async with client_of(fleet, ledger) as (client, _):
            server = server_for(
                client,
                user,
                name=fleet.name,
                conversation=conversation,
                approval_wait=approval_wait,
                tags=tag or None,
                only=only or None,
                query=query,
                limit=limit,
            )
            serving, stopped = asyncio.create_task(serve_stdio(server, wire)), asyncio.Event()
            serving.add_done_callback(lambda _: stopped.set())
            for number in (signal.SIGINT, *shutdown_signals()):
                asyncio.get_running_loop().add_signal_handler(number, stopped.set)
            await stopped.wait()
            signalled = serving.cancel()
        if signalled:  # the calls that ran have ended, but nothing interrupts the SDK's read of standard input
            os._exit(Exit.INTERRUPTED)
        await serving

    with contextlib.redirect_stdout(sys.stderr):  # what tools print is not a message
        asyncio.run(serve())
