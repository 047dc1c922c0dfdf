"""Encrypted messages, between real workers and clients."""

import asyncio
import contextlib
import urllib.request
from functools import partial

import pytest

from tests.privacy.shop import cli
from tests.support.servers import free_port, wait_until
from tests.support.turns import call, one, submit
from toolfleet_contracts import ConfigurationError, FleetUnavailable
from toolfleet_contracts.messages import Header
from toolfleet_producers import rpc_channel
from toolfleet_producers.broker import Broker, Listener, envelope, sealing
from toolfleet_producers.encryption import Keyring, Undecryptable, new_key

A, B = new_key(), new_key()
APP = """
import os
from toolfleet_workers import Fleet

fleet = Fleet(os.environ["FLEET"])


@fleet.tool(description="Echo.", key="{text}")
def echo(text: str):
    return text
"""


@pytest.fixture
def app(tmp_path):
    (tmp_path / "echoing.py").write_text(APP)
    return "echoing:fleet"


def test_the_broker_carries_no_payload_and_other_keys_get_a_clear_error(deploy, app, broker_url, monkeypatch):
    monkeypatch.setattr(rpc_channel, "_OTHER_KEYS_SECONDS", 0.1)
    fleet, carried = deploy(app, broker_url, TOOLFLEET_ENCRYPTION_KEYS=A), []
    broker, client = Broker(fleet.name, broker_url), fleet.client(encryption_keys=A)
    with contextlib.closing(Listener(broker, broker.intake(), carried.append)), pytest.raises(FleetUnavailable):
        submit(fleet.client(encryption_keys=A, patience_seconds=1), call("echo", text="MARK"))
    fleet.worker()
    with contextlib.closing(Listener(broker, broker.results("overheard"), carried.append)):
        sent = len(carried)
        assert one(client, call("echo", text="MARK"), reply_queue="overheard").output == "MARK"
        wait_until(lambda: len(carried) > sent > 0, 10, "a result")
    assert not any(b"MARK" in body or b"acme" in body for body in carried)

    for keys in (None, B, f"plain,{A}"):
        with pytest.raises(ConfigurationError, match="different keys"):
            one(fleet.client(encryption_keys=keys), call("echo", text="refused"))
    assert not one(client, call("echo", text="refused"), reply_queue="own").duplicate

    async def delivered():
        async with contextlib.aclosing(client.aio.results("own")) as results:
            return await anext(results)

    assert asyncio.run(delivered()).result.output == "refused"


def test_workers_with_keys_wait_for_the_others_and_clients_can_follow_later(deploy, app, postgresql_url):
    fleet = deploy(app)
    old, plain = fleet.worker(), fleet.client()
    assert not one(plain, call("echo", text="once")).duplicate
    new = fleet.worker("--http-port", str(port := free_port()), wait=False, TOOLFLEET_ENCRYPTION_KEYS=f"plain,{A}")
    wait_until(lambda: "without keys have stopped" in new.output(), 30, "it to wait")
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/readyz") as ready:
        assert ready.status == 200
    assert old.terminate() == 0
    new.wait_ready()
    for client in (plain, fleet.client(encryption_keys=f"{A},plain")):
        assert one(client, call("echo", text="once")).duplicate
    assert "is not set" in fleet.cli("worker").stderr
    command = partial(cli, fleet.name, postgresql_url)
    assert "does not list" in str(command("calls").exception)
    assert "not encrypted yet" in command("keys", "list").stdout
    assert command("keys", "rotate", keys=A).exit_code == 0
    assert "written with" in (listed := command("keys", "list").stdout) and "not encrypted" not in listed


def test_a_message_cannot_be_changed_or_moved_to_another_queue():
    keys, plain = Keyring(A), envelope.wrap("task", Header(reply_to="me"), ["payload"])
    body = sealing.seal(keys, "here", "me", plain)["body"]
    assert sealing.unseal(Keyring(f"{B}, {A}\n"), "here", body) == plain["body"]
    assert sealing.sender_of(body) == sealing.sender_of(plain["body"]) == "me"
    for queue, forged in (
        ("there", body),
        ("here", body[:-1]),
        ("here", body.replace(b":me:", b":us:")),
        ("here", body[:13]),
    ):
        with pytest.raises(Undecryptable, match="altered"):
            sealing.unseal(keys, queue, forged)
