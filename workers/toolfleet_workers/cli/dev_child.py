"""The process that `toolfleet dev` starts for each version of the code: a worker, and the server in front of it."""

import asyncio
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolfleet_contracts import Actor, FleetError
from toolfleet_workers.cli.common import complain, err, load_fleet, out, start_logging
from toolfleet_workers.cli.serve import url_of
from toolfleet_workers.cli.trying import approver_for, local_worker
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.hosting.signals import shutdown_signals
from toolfleet_workers.ledger import tokens
from toolfleet_workers.ledger.database import Database, LedgerUnavailable, sqlite_url
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.server.access import Backend
from toolfleet_workers.server.api import gate
from toolfleet_workers.server.app import create_server
from toolfleet_workers.server.console.signing_in import sign_in
from toolfleet_workers.server.problems import Refusal

#: How long a reload waits for open requests while no call is running.
_GRACE_SECONDS = 2

_WAYS_IN = """
The console, for approvals and the audit trail:
  {url}/sign-in?token={approve}

For Client("{fleet}"), or for an agent in any language that posts turns to the HTTP API:
  export TOOLFLEET_URL={url}
  export TOOLFLEET_TOKEN={submit}

An MCP host acts as {actor.id} of the tenant {actor.tenant} (roles: {roles}):
  {host}

The ledger is {ledger}. Ctrl-C stops.
"""


def serve(listener: socket.socket, app: str, actor: Actor, folder: Path, announced: Path) -> None:
    """announced: a file that holds the ways in as they were last printed."""
    fleet, ledger = load_fleet(app), folder / "ledger.db"
    embedded = local_worker(fleet, sqlite_url(ledger).render_as_string())
    stop: SimpleQueue[object] = SimpleQueue()

    def on_signal(number: int, _: object) -> None:
        if not embedded.has_started:  # it has claimed nothing, and its lifespan may never return
            os._exit(128 + number)
        stop.put(number)

    for number in (signal.SIGINT, *shutdown_signals()):
        signal.signal(number, on_signal)
    with embedded as client, ThreadPoolExecutor() as pool:
        worker, url = embedded.worker, url_of(listener)
        server = _server_for(Backend(fleet.registry, worker.settings, worker.database, client.aio))
        secrets = _tokens(worker.database, fleet, actor, folder / f"{fleet.name}-tokens.json")
        host = {"type": "http", "url": f"{url}/mcp", "headers": {"Authorization": f"Bearer {secrets[Purpose.MCP]}"}}
        roles = ", ".join(sorted(actor.roles)) or "none; --role gives one"
        ways_in = _WAYS_IN.format(
            fleet=fleet.name, url=url, actor=actor, roles=roles, host=json.dumps(host), ledger=ledger, **secrets
        )
        if not announced.exists() or announced.read_text("utf-8") != ways_in:
            announced.write_text(ways_in, "utf-8")
            out.print(ways_in, soft_wrap=True)
        out.print(f"The fleet {fleet.name} is ready. Tools: {len(fleet.tools)}.", soft_wrap=True)

        serving = pool.submit(server.run, [listener])  # on the main thread, uvicorn would take the signals over
        serving.add_done_callback(stop.put)
        stop.get()
        if running := len(worker.lanes.claims):
            err.print(f"Waiting for the calls that are running: {running}.")
        else:
            server.config.timeout_graceful_shutdown = _GRACE_SECONDS
        server.should_exit = True
        serving.result()


def _server_for(backend: Backend) -> uvicorn.Server:
    server = create_server(backend)
    site = server.config.app
    assert isinstance(site, FastAPI)
    site.add_api_route("/sign-in", _sign_in_by_link, include_in_schema=False)
    site.add_middleware(_SayReloading)
    return server


def _tokens(database: Database, fleet: Fleet, actor: Actor, file: Path) -> dict[str, str]:
    """Returns a secret for each purpose. They are kept, so that a browser and an agent need to be set up only once."""
    approver, roles = approver_for(fleet, actor.id)
    wanted: dict[Purpose, tuple[str, list[str] | None, Collection[str]]] = {
        Purpose.APPROVE: (approver, None, roles),
        Purpose.SUBMIT: ("agent", None, ()),
        Purpose.MCP: (actor.id, [actor.tenant], actor.roles),
    }
    secrets: dict[str, str] = json.loads(file.read_text()) if file.exists() else {}
    with database.transaction() as tx:
        for purpose, (holder, tenants, its_roles) in wanted.items():
            old = tokens.find(tx, fleet.name, secrets.get(purpose, ""))
            if old and (old.holder, old.tenants, set(old.roles)) == (holder, tenants, set(its_roles)):
                continue
            if old:
                tokens.revoke(tx, fleet.name, old.id, by="dev")
            _, secrets[purpose] = tokens.issue(tx, fleet.name, holder, purpose, tenants, its_roles, by="dev")
    (draft := file.with_suffix(".new")).touch(0o600)
    draft.write_text(json.dumps(secrets))
    draft.replace(file)
    return secrets


def _sign_in_by_link(request: Request, token: str = "") -> Response:
    """`toolfleet serve` has no such route, because a link ends up in histories and logs."""
    return sign_in(request, token)


class _SayReloading:
    """Tells a request that a reload has cut short to come again."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        may_answer = scope["type"] == "http"

        async def noting(message: Message) -> None:
            nonlocal may_answer
            may_answer = False
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except asyncio.CancelledError:
            if may_answer:
                refusal = Refusal(503, "UNAVAILABLE", "The app is being reloaded. Send the request again unchanged.")
                await gate.problem(refusal)(scope, receive, send)


def _stop_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    parent, descriptor, app, actor, folder, announced = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_stop_with_parent, args=[int(parent)], daemon=True).start()
    start_logging()
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    try:
        serve(listener, app, Actor.model_validate_json(actor), Path(folder), Path(announced))
    except (FleetError, LedgerUnavailable) as error:
        complain(str(error))
    except Exception as error:
        traceback.print_exc(limit=0 if isinstance(error, SyntaxError) else None)
    os._exit(0)  # a thread that the app has started must not hold up the reload


if __name__ == "__main__":
    main()
