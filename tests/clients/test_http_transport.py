"""The client over HTTP: where its token goes, and what it does when the way to the server is in trouble."""

import asyncio
import contextlib
import dataclasses
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.clients.front import Front
from tests.support.processes import environment
from tests.support.servers import free_port, make_certificate, wait_until
from tests.support.turns import USER, call, one, submit, where
from toolfleet_contracts import ConfigurationError, FleetUnavailable, NotFound, ResultTimeout, TurnTooLarge
from toolfleet_producers import AsyncClient, Client
from toolfleet_producers.broker import Broker
from toolfleet_producers.http import poster
from toolfleet_workers.server.api import relay


@pytest.fixture(scope="module")
def token(shared_front):
    return shared_front.issue("app", "submit")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"url": "http://tools.invalid", "token": "s3cret"}, "in clear"),
        ({"url": "http://127.0.0.1.invalid", "token": "s3cret"}, "in clear"),
        ({"url": "https://user:s3cret@tools.invalid", "token": "t"}, "no user"),
        ({"url": "https://tools.invalid?token=s3cret", "token": "t"}, "no query"),
        ({"url": "redis://:s3cret@localhost", "token": "t"}, "TOOLFLEET_BROKER_URL"),
        ({"url": "http://localhost:port", "token": "t"}, "TOOLFLEET_URL"),
        ({"token": "s3cret"}, "TOOLFLEET_URL"),
        ({"url": "http://localhost"}, "TOOLFLEET_TOKEN"),
        ({"url": "http://localhost", "token": "s3cret\nHost: x"}, "TOOLFLEET_TOKEN"),
        ({"url": "http://localhost", "token": "t", "broker_url": "redis://localhost"}, "not both"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_sent(settings, complaint):
    with pytest.raises(ConfigurationError, match=complaint) as refusal:
        Client("shop", **settings)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_no_frame_of_a_bad_settings_error_shows_the_token_to_sentry(kind):
    with pytest.raises(ConfigurationError) as refusal:
        kind("shop", url="http://tools.invalid", token="s3cret")
    variables = str([entry.locals for entry in refusal.traceback[1:]])
    assert "tools.invalid" in variables and "s3cret" not in variables


def test_plain_http_beyond_loopback_can_be_asked_for():
    assert AsyncClient("shop", url="http://tools.invalid", token="t", allow_http=True).fleet == "shop"


def test_the_environment_names_the_server_unless_it_also_names_a_broker(front, token, monkeypatch):
    nowhere = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("TOOLFLEET_URL", front.url)
    monkeypatch.setenv("TOOLFLEET_TOKEN", token)
    monkeypatch.setenv("HTTP_PROXY", f"http://{nowhere}")  # which would see the token
    with Client(front.fleet) as client:
        assert client.specs(USER)
    monkeypatch.setenv("TOOLFLEET_BROKER_URL", f"redis://{nowhere}")
    with Client(front.fleet, url=front.url) as client:
        assert client.specs(USER)
    with Client(front.fleet, patience_seconds=0.1) as client, pytest.raises(FleetUnavailable, match="broker"):
        client.specs(USER)


@pytest.fixture(scope="module")
def program_output(shared_front, token):
    """What a program prints that first lacks httpx, and later uses a client after its main thread has ended."""
    script = """
import sys, threading
from toolfleet_contracts import Actor, ConfigurationError
from toolfleet_producers import Client
Client("shop", broker_url="redis://localhost")
assert "httpx" not in sys.modules
sys.modules["httpx"] = None
try:
    Client("shop")
except ConfigurationError as error:
    print(error)
del sys.modules["httpx"]

def late():
    threading.main_thread().join()
    print("Late:", client.specs(Actor(tenant="acme", id="u"), only=["echo"])[0].name)

client = Client(sys.argv[1], patience_seconds=10)
client.aio.channel
threading.Thread(target=late).start()
"""
    variables = environment(TOOLFLEET_URL=f"http://localhost:{shared_front.port}", TOOLFLEET_TOKEN=token)
    done = subprocess.run([sys.executable, "-c", script, shared_front.fleet], env=variables, capture_output=True)
    return (done.stdout + done.stderr).decode()


def test_httpx_is_imported_only_for_a_url_and_its_absence_is_explained(program_output):
    assert 'pip install ".[http]"' in program_output


def test_a_thread_can_connect_after_the_main_thread_has_ended(program_output):
    assert "Late: echo" in program_output


def test_a_turn_goes_on_though_its_timeout_passed_before_it_was_posted(front, token, monkeypatch):
    def attached():
        with contextlib.suppress(NotFound):
            return front.direct.attach(actor=USER, conversation="c", turn="impatient")

    async def slowly(*arguments):
        await asyncio.sleep(0.25)  # like a handshake, for longer than the client takes to notice that nobody waits
        await post(*arguments)

    post = poster.Poster._post
    monkeypatch.setattr(poster.Poster, "_post", slowly)
    with pytest.raises(ResultTimeout):
        one(front.client(token), call("echo", text="a"), turn="impatient", timeout=0)
    assert wait_until(attached, 10).result(60).results[0].output == "a"


def test_a_wrong_token_fleet_or_address_is_told_at_once(front, token):
    with pytest.raises(ConfigurationError, match="unknown, has expired or was revoked"):
        front.client("tf_wrong").specs(USER)
    with Client("other", url=front.url, token=token) as client, pytest.raises(ConfigurationError, match=front.fleet):
        client.specs(USER)
    with pytest.raises(ConfigurationError, match="Is this the address"):
        front.client(token, url=f"{front.url}/v1").specs(USER)
    assert len(front.paths) == 3


def test_the_token_goes_only_to_a_server_whose_certificate_is_trusted(front, token, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with Front(front.backend, certificate := make_certificate(tmp_path)) as secure:
        with pytest.raises(ConfigurationError, match="certificate is not trusted"):
            secure.client(token).specs(USER)
        assert secure.paths == []
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert one(secure.client(token), call("echo", text="a")).output == "a"


def test_a_redirect_is_not_followed(front, token):
    front.script = [(307, {"Location": f"{front.url}/elsewhere"})]
    with pytest.raises(ConfigurationError, match="never sent on"):
        front.client(token).specs(USER)
    assert front.paths == ["/v1/messages"]


def test_a_proxys_errors_are_waited_out(front, token):
    client = front.client(token)
    front.script = [(502, {}), (503, {"Retry-After": "soon"}), (429, {"Retry-After": "1"})]
    began = time.monotonic()
    assert one(client, call("echo", text="a")).output == "a"
    assert len(front.paths) == 4 and time.monotonic() - began > 1
    front.script = [(404, {}), (200, {})]  # once the address has worked, these mean a proxy between deploys
    assert one(client, call("echo", text="b")).output == "b"


def test_patience_ends_with_the_cause(front, token):
    with pytest.raises(FleetUnavailable, match=r"ConnectError.*send it again"):
        front.client(token, url=f"http://127.0.0.1:{free_port()}", patience_seconds=0.3).specs(USER)
    deserted = AsyncClient.on(Broker.private(front.fleet), front.backend.settings)
    with (
        Front(dataclasses.replace(front.backend, client=deserted)) as lonely,
        pytest.raises(FleetUnavailable, match="No worker answered"),
    ):
        one(lonely.client(token, patience_seconds=1), call("echo"))
    deserted.close_now()


async def test_a_turn_that_is_too_large_for_a_proxy_fails_alone(front, token):
    client, front.max_body = front.client(token).aio, 5000
    front.script = [(502, {})] * 3  # so that all three are waiting, and then share a post
    turns = [client.run([call("echo", text="x" * size)], **where()) for size in (1, 9000, 2)]
    small, large, other = await asyncio.gather(*turns, return_exceptions=True)
    assert (small.outcome, type(large), other.outcome) == ("complete", TurnTooLarge, "complete")


def test_a_wait_outlives_the_server_and_the_clients_patience(front, token):
    client = front.client(token, patience_seconds=1)
    handle = submit(client, call("held", gate="restart"))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(handle.result, 60)
        wait_until(lambda: len(front.paths) > 1 and front.open)
        front.stop()
        try:
            with pytest.raises(FleetUnavailable):
                client.specs(USER)
            (front.folder / "restart").touch()
        finally:
            front.start()
        assert waiting.result().results[0].output == "restart"


def test_a_turn_that_outlasts_a_response_is_posted_again_and_is_no_replay(front, token, monkeypatch):
    monkeypatch.setattr(relay, "LONGEST_POST", 0.05)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(front.client(token).run, [call("held", gate="long")], **where())
        wait_until(lambda: front.paths and not front.open)
        (front.folder / "long").touch()
        assert (waiting.result().outcome, waiting.result().replayed, len(front.paths) > 1) == ("complete", False, True)


async def test_waiting_turns_share_a_thread_and_a_few_connections_and_hold_up_no_other(front, token):
    client = front.client(token).aio
    handle = await client.submit([call("held", gate="many")], **where())
    threads, waits = {each for each in threading.enumerate() if each.name == "toolfleet-http"}, []
    for _ in range(3 * poster.MAX_SPARSE_POSTS):
        waits.append(asyncio.ensure_future(handle.result(60)))
        await asyncio.sleep(0.005)
    turns = (client.run([call("held", gate="many")], **where()) for _ in range(60))
    waits += map(asyncio.ensure_future, turns)
    assert (await client.run([call("echo")], **where())).outcome == "complete"
    await asyncio.to_thread(wait_until, lambda: front.open <= poster.MAX_SPARSE_POSTS + 2, 15)
    assert {each for each in threading.enumerate() if each.name == "toolfleet-http"} == threads
    (front.folder / "many").touch()
    assert {turn.outcome for turn in await asyncio.gather(*waits)} == {"complete"}
