import json
import subprocess
import sys

import pytest

from examples.support_agent import agent, golden
from examples.support_agent.shop import fleet, request_refund
from tests.formats.mock_provider import mock_provider
from tests.support.processes import ROOT, environment

CASES = {case.id: case for case in golden.load()}


def example(module, *arguments):
    command = [sys.executable, "-m", f"examples.support_agent.{module}", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment(OPENAI_API_KEY=""), capture_output=True, text=True)


def test_every_kind_has_cases():
    assert {case.kind for case in CASES.values()} == set(golden.KINDS) and len(CASES) == len(golden.load())
    assert all(bool(case.script) == (golden.KINDS[case.kind] == "fleet") for case in CASES.values())


def test_a_fleet_without_its_check_fails(monkeypatch):
    monkeypatch.delitem(request_refund.hooks, "check")
    assert len(golden.faults_of(CASES["more-than-paid"], golden.scripted(CASES["more-than-paid"]))) == 3


@pytest.mark.parametrize(
    ("name", "calls", "text", "passes"),
    [
        ("order-status", [("get_order", {"order_id": "A-103"})], "It has shipped.", True),
        ("order-status", [("get_order", {"order_id": "A-100"})], "It has shipped.", False),
        ("order-status", [], "It has shipped.", False),
        ("refund", [("request_refund", {"order_id": "A-100", "amount": 39.9, "reason": "damaged"})], "Done.", True),
        ("greeting", [("search_orders", {"item": ""})], "Hello.", False),
        ("no-order-id", [], "Sure. What is the order's id?", True),
        ("no-order-id", [], "It is on its way.", False),
        ("status-not-request", [("get_order", {"order_id": "A-100"})], "No.", False),
    ],
)
def test_the_judge_tells_a_good_answer_from_a_bad_one(name, calls, text, passes):
    steps = iter([*([("c", tool, json.dumps(arguments))] for tool, arguments in calls), text])
    with mock_provider(lambda _: next(steps)) as server, agent.endpoint(f"{server.url}/v1", "scripted") as model:
        assert (golden.faults_of(CASES[name], model) == []) is passes


def test_the_fleet_passes_its_cases_and_no_model_is_scored_that_did_not_run(capsys):
    with pytest.raises(golden.typer.Exit) as ended:
        golden.main()
    lines = capsys.readouterr().out.splitlines()
    assert ended.value.exit_code == 0, "\n".join(lines)
    assert [line.split()[0] for line in lines] == list(golden.KINDS)
    assert ["not run" in line for line in lines] == [True] * 4 + [False] * 4


def test_a_model_that_never_stops_is_stopped():
    case = CASES["empty-result"].model_copy(update={"script": CASES["empty-result"].script * 20})
    with fleet.testing() as client:
        run = agent.answer(golden.scripted(case), client, agent.CUSTOMER, "c", "?")
    assert (len(run.turns), run.answer) == (agent.MAX_STEPS, None)


def test_the_trace_in_the_readme_is_what_the_agent_prints():
    refund = '{"order_id":"A-100","amount":"%s","reason":"damaged"}'
    steps = iter(
        [
            [("a", "search_orders", '{"item":"kettle"}')],
            [("b", "request_refund", refund % "49.90")],
            [("c", "request_refund", refund % "39.90")],
            "I have refunded 39.90, the full price of the kettle.",
        ]
    )
    with mock_provider(lambda _: next(steps)) as server:
        done = example(
            "agent", "--base-url", f"{server.url}/v1", "--model", "m", "My kettle came broken. Refund it all."
        )
    assert done.returncode == 0, done.stderr
    assert f"```text\n{done.stdout}```" in (ROOT / "examples/support_agent/README.md").read_text()


TRACED = """
import json, sentry_sdk
from examples.support_agent import agent, golden

class Nowhere(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        pass

sentry_sdk.init(transport=Nowhere(), traces_sample_rate=1.0, default_integrations=False)
case = next(case for case in golden.load() if case.id == "corrected-amount")
with agent.fleet.testing() as client:
    run = agent.answer(golden.scripted(case), client, agent.CUSTOMER, "c", case.question)
print(json.dumps([turn.results[0].trace_id for turn in run.turns]))
"""


def test_with_sentry_on_the_turns_of_one_question_share_a_trace():
    done = subprocess.run([sys.executable, "-c", TRACED], cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout)
    assert first and first == second
