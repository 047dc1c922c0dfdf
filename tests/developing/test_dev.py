"""`toolfleet dev`, in a real process."""

import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.processes import COMMAND, environment
from tests.support.servers import wait_until
from toolfleet_contracts import Actor
from toolfleet_producers import Client

SHOP = '''
from toolfleet_workers import Fleet

fleet = Fleet("shop")


@fleet.tool(approval=True, approvers={"finance"}, roles={"verified"})
def refund():
    """Refund."""
    return "version 1"
'''
TURN = {
    "actor": {"tenant": "acme", "id": "u-1", "roles": ["verified"]},
    "conversation": "c",
    "turn": "1",
    "calls": [{"name": "refund", "arguments": {}}],
}


@pytest.fixture
def dev(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    variables = environment(TOOLFLEET_DATABASE_URL=f"sqlite:///{tmp_path}/production.db")
    command = [*COMMAND, "dev", "--app", "shop:fleet", "--port", "0", "--role", "verified"]
    with (
        open(tmp_path / "log", "wb") as log,
        subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=log, stderr=log) as process,
    ):
        yield process
        process.terminate()
        print((tmp_path / "log").read_text())


def test_a_call_that_waits_outlives_a_syntax_error_and_runs_the_new_code(dev, tmp_path):
    def printed(pattern):
        return wait_until(lambda: re.search(pattern, (tmp_path / "log").read_text()), 60, pattern)[1]

    printed("(is ready)")
    url, link = printed(r"TOOLFLEET_URL=(\S+)"), printed(r"(http\S+sign-in\S+)")
    bearer, host = {"Authorization": "Bearer " + printed(r"TOOLFLEET_TOKEN=(\S+)")}, json.loads(printed(r'(\{"type.*)'))
    assert url.startswith("http://127.0.0.1:")
    with (
        httpx.Client(base_url=url, headers=bearer, timeout=60, trust_env=False) as agent,
        httpx.Client(base_url=url, follow_redirects=True, timeout=60, trust_env=False) as browser,
        ThreadPoolExecutor() as pool,
    ):
        (ref,) = agent.post("/v1/turns", json=TURN).json()["refs"]
        waiting = pool.submit(agent.post, "/v1/turns?until=decided&wait=60", json=TURN)
        assert browser.get("/sign-in?token=wrong").status_code == 403
        assert browser.get(link, headers={"Host": "shop.example"}).status_code == 403
        assert ref in browser.get(link).text

        (tmp_path / "shop.py").write_text(SHOP + "def (")
        printed(r"(?s)(SyntaxError.*Waiting for a change)")
        assert (waiting.result().status_code, "reloaded" in waiting.result().text) == (503, True)
        assert "not running" in agent.post("/v1/turns", json=TURN).json()["detail"]

        (tmp_path / "shop.py").write_text(SHOP.replace("version 1", "version 2"))
        printed(r"(?s)(is ready.*is ready)")
        page = browser.get(f"/calls/{ref}").text
        form = {"read": "true", "csrf": re.search(r'name="csrf" value="(\w+)"', page)[1]}
        assert browser.post(f"/calls/{ref}/approve", data=form).status_code == 200
        assert agent.post("/v1/turns?until=decided", json=TURN).json()["results"][0]["output"] == "version 2"
        with Client("shop", url=url, token=printed(r"TOOLFLEET_TOKEN=(\S+)")) as client:
            assert client.call(ref, actor=Actor(**TURN["actor"])).result.output == "version 2"
        listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
        accept = {"Accept": "application/json, text/event-stream"}
        assert '"refund"' in agent.post(host["url"], headers=host["headers"] | accept, json=listing).text

        dev.send_signal(signal.SIGINT)
        assert dev.wait(30) == 0
    assert (tmp_path / "log").read_text().count("sign-in") == 1
    assert not (tmp_path / "production.db").exists()
