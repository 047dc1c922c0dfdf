"""The commands, in real processes."""

import json
import re
import socket
import subprocess
import sys

import httpx
import jsonschema_rs

from tests.server.site import ACTOR, Process, call, program, submission
from tests.support.processes import ROOT, environment, toolfleet
from tests.support.servers import wait_until
from toolfleet_contracts import State, messages
from toolfleet_contracts.calls import ProposedCall
from toolfleet_workers.server import message_schemas

SHOP = """
import os
import sentry_sdk
from toolfleet_workers import Fleet

class Spy(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        print("to Sentry:", envelope.serialize(), flush=True)

if "SPY" in os.environ:
    sentry_sdk.init("http://key@127.0.0.1:9/1", transport=Spy, traces_sample_rate=1)

fleet = Fleet(os.environ["FLEET"])

@fleet.tool(approval=True, approvers={"finance"})
def refund(amount: int) -> int:
    "Pay back."
    return amount
"""


def bearer(secret):
    return {"headers": {"Authorization": f"Bearer {secret.strip()}"}, "trust_env": False, "timeout": 60}


def test_the_node_example_closes_a_turn_on_the_demo_where_a_refund_waits(tmp_path):
    node = program("node", "nodejs")
    with Process(tmp_path, "demo", "--serve") as demo:
        to_approve, to_submit, _ = re.findall(r"tf_\w+", demo.output())
        command = [node, ROOT / "examples" / "node" / "close-turn.mjs"]
        variables = environment(TOOLFLEET_URL=demo.url, TOOLFLEET_TOKEN=to_submit)
        first, again = (subprocess.run(command, env=variables, capture_output=True, text=True) for _ in range(2))
        order, ticket = json.loads(first.stdout)
        assert (order["tool_call_id"], json.loads(order["content"])["item"]) == ("call_1", "Mugs")
        assert json.loads(ticket["content"])["ticket"] == "T-2"
        assert again.stdout == first.stdout and "replayed" in again.stderr

        for url in (f"{demo.url}/v1/calls?limit=1&state={state}" for state in State):
            wait_until(lambda url=url: httpx.get(url, **bearer(to_approve)).json()["calls"], what=url)
        waiting = httpx.get(f"{demo.url}/v1/approvals", **bearer(to_approve)).json()["calls"][0]
        httpx.post(f"{demo.url}/v1/calls/{waiting['ref']}/approve", **bearer(to_approve))
        httpx.get(f"{demo.url}/v1/turns/{waiting['ref'][:32]}?wait=30&until=decided", **bearer(to_submit))
        assert demo.stop() == 0
        assert demo.output().count("A-101 420.00") == 1


def test_serve_runs_in_front_of_real_workers(deploy, tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    deployment = deploy("shop:fleet")
    deployment.worker(wait=False)
    with Process(tmp_path, "serve", SPY=1, **deployment.variables) as server:
        assert server.url.startswith("http://127.0.0.1:")
        submit = deployment.cli("tokens", "create", "app", "--purpose", "submit", "--all-tenants").stdout
        options = ("--purpose", "approve", "--tenant", "acme", "--role", "finance", "--days", "1")
        approve = deployment.cli("tokens", "create", "boss", *options).stdout
        body = submission(call("refund", amount=5))
        (ref,) = httpx.post(f"{server.url}/v1/turns", json=body, **bearer(submit)).json()["refs"]
        assert httpx.post(f"{server.url}/v1/calls/{ref}/approve", **bearer(approve)).json()["approver"] == "boss"
        turn = httpx.post(f"{server.url}/v1/turns?until=decided", json=body, **bearer(submit)).json()
        assert turn["results"][0]["output"] == 5

        assert deployment.cli("tokens", "revoke", approve.split("_")[1]).returncode == 0
        assert httpx.get(f"{server.url}/v1/approvals", **bearer(approve)).status_code == 401
        listed = deployment.cli("tokens", "list", "--json").stdout
        tokens = [(each["holder"], bool(each["revoked_at"])) for each in map(json.loads, listed.splitlines())]
        assert tokens == [("app", False), ("boss", True)]
        assert server.stop() == 0
        assert "post_turn 200" in server.output() and submit.strip()[-32:] not in server.output() + listed
        assert "to Sentry" not in server.output()


def test_the_command_line_resolves_as_the_server_does(new_site, tmp_path):
    imports = "from tests.server.site import Bank\nfrom toolfleet_workers import Fleet\n"
    (tmp_path / "bank.py").write_text(f"{imports}Bank(fleet := Fleet({new_site.fleet.name!r}))")
    ref = new_site.ref(call("wire", to="x"))
    options = ("--app", "bank", "--ledger", "ledger.db", "--succeeded", "--output", '{"pin": "1234"}')
    own = new_site.viewer.get(f"/v1/calls/{ref}").json()["actor"]["id"]
    for person, objection in [((own, "--role", "finance"), "their own call"), (("boss",), "roles: finance")]:
        assert objection in toolfleet("resolve", ref, *options, "--as", *person, cwd=tmp_path).stderr
    assert toolfleet("resolve", ref, *options, "--as", "boss", "--role", "finance", cwd=tmp_path).returncode == 0
    assert new_site.viewer.get(f"/v1/calls/{ref}").json()["result"]["output"] == {"pin": "**********"}


def test_a_token_is_never_for_every_tenant_by_omission(tmp_path):
    done = toolfleet("tokens", "create", "x", "--purpose", "view", "--app", "toolfleet_workers.demo.shop", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and "--all-tenants" in done.stderr


def test_a_port_that_is_taken_is_a_clear_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = toolfleet("demo", "--serve", "--port", taken.getsockname()[1], cwd=tmp_path)
    assert done.returncode == 2 and "Cannot listen" in done.stderr


def test_without_the_extra_the_command_says_how_to_install_it():
    script = "import sys; sys.modules['fastapi'] = None; from toolfleet_workers.cli import main; main()"
    command = [sys.executable, "-c", script, "serve", "--app", "shop"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 2 and 'pip install ".[serve]"' in done.stderr


def test_the_published_schemas_match_the_code():
    published = {path.name: json.loads(path.read_text()) for path in (ROOT / "docs" / "schemas").glob("*.json")}
    made = {name: json.loads(text) for name, text in message_schemas.files().items()}
    assert published == made, "Run: toolfleet schemas docs/schemas"
    calls = [ProposedCall(id="1", name="echo", arguments="{}", refusal=("FORBIDDEN", "No.", "ask_user"))]
    request = messages.Submit(id="r", actor=ACTOR, conversation="c", turn="t", calls=calls).model_dump(mode="json")
    assert jsonschema_rs.is_valid(published["request.json"], request)
    del request["kind"]
    assert not jsonschema_rs.is_valid(published["request.json"], request)
