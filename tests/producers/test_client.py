import asyncio
import subprocess
import sys

import pytest

from tests.conftest import running
from tests.support.processes import environment
from tests.support.servers import Redis, free_port, make_certificate
from tests.support.turns import USER, call, one, submit, where
from toolfleet_contracts import ConfigurationError, FleetError, FleetUnavailable
from toolfleet_producers import Client, pending_requests

APP = "tests.apps.counter:fleet"


@pytest.mark.parametrize("url", [None, "memory://", "sqs://queue", "localhost:6379"])
def test_a_client_says_that_it_needs_a_broker(url):
    with pytest.raises(ConfigurationError, match=r"Redis or RabbitMQ.*fleet\.embedded"):
        Client("shop", broker_url=url)


@pytest.mark.parametrize("scheme", ["redis", "amqp"])
def test_a_broker_that_is_away_is_named_without_its_password(scheme, caplog):
    url = f"{scheme}://user:hunter2@127.0.0.1:{free_port()}/0"
    with Client("shop", broker_url=url, patience_seconds=0.5) as client, pytest.raises(FleetUnavailable) as caught:
        client.tools(USER)
    assert f"Cannot reach the broker at {scheme}://127.0.0.1" in str(caught.value)
    assert "hunter2" not in str(caught.value) + caplog.text


def test_a_client_survives_a_fork_and_imports_no_sql(deploy):
    fleet = deploy(APP)
    fleet.worker()
    script = """
import os, sys
from tests.support.turns import call, one, submit
from toolfleet_producers import Client
client = Client(os.environ["FLEET"])
handle = submit(client, call("read", name="parent"))
if (child := os.fork()) == 0:
    assert handle.result(30).results[0].ok
    os._exit(one(client, call("read", name="child"), conversation="child").output["name"] != "child")
assert os.waitpid(child, 0)[1] == 0 and one(client, call("read", name="after")).ok
assert "sqlalchemy" not in sys.modules and "toolfleet_workers" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], env=environment(**fleet.variables), capture_output=True)
    assert done.returncode == 0, done.stderr


def test_a_handle_says_so_when_its_client_has_closed(fleet):
    fleet.add_tool(name="act", description="Act.", schema={}, handler=lambda ctx, args: None)
    with fleet.testing() as client:
        handle = submit(client, call("act"))
    with pytest.raises(FleetError, match="closed"):
        handle.result(30)


def test_a_brokers_certificate_is_checked(deploy, tmp_path):
    with running(Redis(certificate=make_certificate(tmp_path))) as server:
        fleet = deploy(APP, f"{server.url}?ssl_ca_certs={server.certificate}")
        fleet.worker()
        assert one(fleet.client(), call("read", name="a")).ok
        with pytest.raises(FleetUnavailable, match=r"Cannot reach.*certificate is not trusted"):
            fleet.client(broker_url=server.url, patience_seconds=1).tools(USER)


async def test_a_lost_request_is_sent_again_while_older_ones_are_being_polled(fleet, monkeypatch):
    fleet.add_tool(name="ask", description="Ask.", schema={}, handler=print, approval=True)
    async with fleet.testing() as client:
        handle = await client.submit([call("ask")], **where())
        monkeypatch.setattr(pending_requests, "LONGEST_PAUSE", 0.2)
        polling = asyncio.create_task(client.call(handle.refs[0], actor=USER, until="decided"))
        await handle.peek()
        with monkeypatch.context() as losing:
            losing.setattr(client._channel()._publisher, "send", lambda *_: None)
            lost = asyncio.create_task(client.run([call("nothing")], **where(timeout=20)))
            await asyncio.sleep(0)
        assert (await lost).outcome == "failed"
        polling.cancel()


def test_a_forked_child_is_told_why_an_embedded_client_is_no_use_and_leaves_it_to_the_parent():
    script = """
import os, sys
from tests.support.turns import call, one
from toolfleet_contracts import ConfigurationError
from toolfleet_workers import Fleet
fleet = Fleet("forking")
fleet.add_tool(name="pid", description="Act.", schema={}, handler=lambda ctx, args: os.getpid())
with fleet.testing() as client:
    assert one(client, call("pid")).ok
    if os.fork() == 0:
        for use in (lambda: one(client, call("pid")), lambda: next(client.results("agents"))):
            try:
                use()
            except ConfigurationError as error:
                print("before the process forked" in str(error))
        sys.exit(0)
    assert os.wait()[1] == 0 and one(client, call("pid")).output == os.getpid()
"""
    done = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["True", "True"]), done.stderr
