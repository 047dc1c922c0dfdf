"""A small bank on an embedded fleet, behind a real HTTP server on loopback."""

import asyncio
import contextlib
import itertools
import os
import re
import shutil
import subprocess
import threading
from decimal import Decimal

import httpx
import pytest
from pydantic import SecretStr

from tests.support.processes import COMMAND, environment
from tests.support.servers import wait_until
from toolfleet_workers import ToolError
from toolfleet_workers.cli.serve import listen
from toolfleet_workers.ledger import tokens
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.server.access import Backend
from toolfleet_workers.server.app import create_server

ACTOR = {"tenant": "acme", "id": "u-1", "roles": ["verified"]}

_numbers = itertools.count()


def program(name, package):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed: `apt-get install {package}`")
    return path


def call(tool, /, **arguments):
    return {"name": tool, "arguments": arguments}


def submission(*calls, **fields):
    source = {} if "response" in fields else {"calls": list(calls)}
    return {"actor": ACTOR, "conversation": "c", "turn": f"t{next(_numbers)}", **source, **fields}


class Bank:
    """It counts for itself what its handlers were given."""

    def __init__(self, fleet):
        self.paid, self.echoed, self.mailed = [], [], []
        self.open = threading.Event()

        def echo(ctx, arguments):
            self.echoed.append(arguments)
            return arguments

        fleet.add_tool(name="echo", description="Echo.", schema={"type": "object"}, handler=echo, effect="read")

        @fleet.tool(effect="read", timeout=120)
        async def slow() -> str:
            """Answer once the bank opens."""
            while not self.open.is_set():
                await asyncio.sleep(0.01)
            return "open"

        @fleet.tool(roles={"verified"}, approval=True, approvers={"finance"})
        def refund(amount: Decimal, memo: str = "", pin: SecretStr | None = None) -> dict:
            """Pay back."""
            self.paid.append(amount)
            return {"paid": str(amount), "memo": memo, "pin": "4321-from-upstream"}

        @refund.preview
        def describe(ctx, args) -> str:
            return f"Pay back {args.amount}. {args.memo[:200]}"

        @fleet.tool(approval=lambda args: False, approvers={"finance"})
        def wire(to: str, pin: SecretStr | None = None) -> None:
            """Send money, and lose the answer."""
            raise ConnectionError

        @fleet.tool(effect="idempotent")
        async def mail(to: int) -> None:
            """Send a letter."""
            if to % 10 == 3:
                raise ToolError("NO_ADDRESS", "There is no address on file.")
            self.mailed.append(to)

        @fleet.bulk(mail)
        def mail_all(count: int):
            """Send many."""
            yield [{"to": to} for to in range(count)]


class Site:
    def __init__(self, fleet, database_url, **settings):
        self.fleet = fleet
        self.bank = Bank(fleet)
        self._embedded = fleet.testing(database_url=database_url, **settings)

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self.client = self._stack.enter_context(self._embedded)
            self._stack.callback(self.bank.open.set)
            self.worker = worker = self._embedded.worker
            self.database = worker.database
            self.backend = Backend(self.fleet.registry, worker.settings, self.database, self.client.aio)
            self.url = self.replica()
            self.submitter = self.api(self.issue("orchestrator", "submit"))
            self.approver = self.api(self.issue("boss", "approve", roles=["finance"]))
            self.viewer = self.api(self.issue("auditor", "view"))
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    def replica(self, backend=None):
        """Starts another server on the same ledger, and returns its URL."""
        listener = self._stack.enter_context(listen("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = create_server(backend or self.backend)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(setattr, server, "should_exit", True)
        wait_until(lambda: server.started)
        return url

    def issue(self, holder, purpose, tenants=("acme",), **options):
        """The new token's secret."""
        with self.database.transaction() as tx:
            return tokens.issue(tx, self.fleet.name, holder, Purpose(purpose), tenants, by="admin", **options)[1]

    def revoke(self, secret):
        with self.database.transaction() as tx:
            tokens.revoke(tx, self.fleet.name, secret.split("_")[1], by="admin")

    def http(self, url=None, **options):
        client = httpx.Client(base_url=url or self.url, timeout=60, trust_env=False, verify=False, **options)
        self._stack.callback(client.close)
        return client

    def api(self, secret, url=None):
        client = self.http(url, headers={"Authorization": f"Bearer {secret}"})
        client.secret = secret
        return client

    def console(self, secret):
        """A client that has signed in. Its `csrf` is what the pages' forms carry."""
        client = self.http()
        assert client.post("/login", data={"token": secret}).status_code == 303
        client.csrf = re.search(r'name="csrf" value="(\w+)"', client.get("/").text)[1]
        return client

    def post(self, *calls, wait=30, **fields):
        response = self.submitter.post("/v1/turns", params={"wait": wait}, json=submission(*calls, **fields))
        assert response.is_success, response.text
        return response.json()

    def ref(self, a_call, **fields):
        return self.post(a_call, **fields)["refs"][0]

    def state(self, ref):
        return self.viewer.get(f"/v1/calls/{ref}").json()["state"]

    def wait_for(self, ref, state):
        wait_until(lambda: self.state(ref) == state, what=f"the call to be {state}")


class Process:
    """A `toolfleet` command that serves, until it has said where."""

    def __init__(self, folder, *arguments, **variables):
        self._log = folder / f"server-{next(_numbers)}.log"
        with open(self._log, "wb") as file:
            self.process = subprocess.Popen(
                [*COMMAND, *arguments, "--port", "0"],
                env=environment(**variables),
                stdout=file,
                stderr=file,
                cwd=folder,
            )

    def __enter__(self):
        def url():
            assert self.process.poll() is None, self.output()
            return re.search(r"(http://[\d.:]+)\s", self.output())

        try:
            self.url = wait_until(url, 60)[1]
            httpx.get(f"{self.url}/healthz", timeout=60, trust_env=False).raise_for_status()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait()

    def output(self):
        return self._log.read_text()

    def stop(self):
        """The exit status after SIGTERM."""
        self.process.terminate()
        return self.process.wait(60)
