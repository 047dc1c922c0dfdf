import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal

import pytest

from tests.server.site import ACTOR, Site, call, submission
from toolfleet_contracts import Actor, Image, formats
from toolfleet_producers import AsyncClient
from toolfleet_producers.broker import Broker


def anthropic(*blocks, stop_reason="tool_use"):
    content = [{"type": "tool_use", "id": f"toolu_{n}", "name": t, "input": a} for n, (t, a) in enumerate(blocks)]
    return {"type": "message", "role": "assistant", "content": content, "stop_reason": stop_reason}


@pytest.mark.parametrize("format", formats.FORMATS)
def test_tools_and_messages_are_those_of_the_python_client(site, format):
    query = {"tenant": "acme", "actor": "u-1", "role": ["verified"], "format": format}
    assert site.submitter.get("/v1/tools", params=query).json()["tools"] == site.client.tools(Actor(**ACTOR), format)
    turn = site.submitter.post("/v1/turns", params={"format": format}, json=submission(call("echo", a=1))).json()
    same = site.client.attach(actor=Actor(**ACTOR), conversation="c", turn=turn["turn"]).result()
    assert turn["messages"] == same.messages(format)


def test_an_actor_without_the_role_is_not_offered_the_tool(site):
    listed = site.submitter.get("/v1/tools?tenant=acme&actor=u-1&format=anthropic").json()["tools"]
    assert {tool["name"] for tool in listed} == set(site.fleet.tools) - {"refund"}


def test_a_vercel_result_with_a_repeated_call_runs_it_once_and_a_lost_call_fails_the_turn(site):
    part = {"type": "tool-call", "toolCallId": "a", "toolName": "echo", "input": {"a": 1}}
    turn = site.post(response={"finishReason": "tool-calls", "content": [part, part]})
    assert (turn["outcome"], len(turn["results"])) == ("complete", 1)
    assert turn["history"] == [{"role": "assistant", "content": [part]}, *turn["messages"]]
    lost = site.post(response={"finishReason": "tool-calls", "content": []})
    assert lost["outcome"] == "failed" and "it has none" in lost["cut_off"]


def test_a_response_gives_the_next_messages_and_posting_it_again_runs_nothing(site):
    response = anthropic(("echo", {"a": 1}), ("nothing", {}))
    first, again = (site.post(response=response, turn="twice") for _ in range(2))
    (message,) = first["messages"]
    assert [(b["tool_use_id"], b["is_error"]) for b in message["content"]] == [("toolu_0", False), ("toolu_1", True)]
    assert first["history"] == [{"role": "assistant", "content": response["content"]}, message]
    assert (first["outcome"], first["replayed"], again["replayed"]) == ("partial", False, True)
    assert again["messages"] == site.viewer.get(f"/v1/turns/{first['id']}").json()["messages"] == [message]
    assert site.bank.echoed == [{"a": 1}]


def test_a_stream_is_read_from_its_events(site):
    def chunk(delta, finish=None):
        return {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    start = {"index": 0, "id": "c1", "type": "function", "function": {"name": "echo", "arguments": '{"a":'}}
    rest = {"index": 0, "function": {"arguments": "2}"}}
    events = [chunk({"tool_calls": [start]}), chunk({"tool_calls": [rest]}), chunk({}, "tool_calls")]
    assert site.post(response=events)["messages"] == [{"role": "tool", "tool_call_id": "c1", "content": '{"a":2}'}]
    assert site.post(response=events[:-1])["results"][0]["code"] == "INCOMPLETE_CALL"


def test_calls_to_the_callers_own_tools_are_handed_back(site):
    turn = site.post(response=anthropic(("mine", {}), ("echo", {})), hand_back=["mine"])
    assert [item["name"] for item in turn["handed_back"]] == ["mine"]
    assert [result["tool"] for result in turn["results"]] == ["echo"]


def test_a_response_without_calls_is_an_empty_turn(site):
    turn = site.post(response=anthropic(stop_reason="end_turn"))
    assert (turn["id"], turn["results"], turn["messages"], turn["outcome"]) == (None, [], [], "complete")


def test_a_turn_id_used_for_other_calls_is_a_conflict(site):
    site.post(call("echo", a=1), turn="taken")
    response = site.submitter.post("/v1/turns", json=submission(call("echo", a=2), turn="taken"))
    assert (response.status_code, response.json()["code"]) == (409, "TURN_CONFLICT")
    assert response.json()["results"][0]["output"] == {"a": 1}
    assert site.bank.echoed == [{"a": 1}]


@pytest.mark.parametrize("wait", [0, 0.05])
def test_a_slow_turn_is_accepted_and_then_polled_on_another_replica(site, wait):
    response = site.submitter.post("/v1/turns", params={"wait": wait}, json=submission(call("slow")))
    assert (response.status_code, response.json()["results"]) == (202, None)
    path, other = f"/v1/turns/{response.json()['id']}", site.api(site.submitter.secret, site.replica())
    assert other.get(path, params={"wait": wait}).status_code == 202
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(other.get, path, params={"wait": 30})
        site.bank.open.set()
    assert (waiting.result().status_code, waiting.result().json()["results"][0]["output"]) == (200, "open")


def test_cancelling_interrupts_a_read(site):
    turn = site.post(call("slow"), wait=0)
    site.wait_for(turn["refs"][0], "running")
    assert site.submitter.post(f"/v1/turns/{turn['id']}/cancel").is_success
    assert site.submitter.get(f"/v1/turns/{turn['id']}?wait=30").json()["results"][0]["status"] == "cancelled"


def test_a_dry_run_pays_nothing_and_dependencies_hold(site):
    assert site.post(call("refund", amount=5), dry_run=True)["results"][0]["code"] == "DRY_RUN"
    assert site.post(call("nothing"), call("echo") | {"after": [0]})["results"][1]["code"] == "DEPENDENCY_FAILED"
    assert site.bank.paid == site.bank.echoed == []


def test_an_approval_is_awaited_and_pays_once(site):
    body = submission(call("refund", amount=12, pin="secret-pin"))
    response = site.submitter.post("/v1/turns?until=decided&wait=0.3", json=body)
    assert response.status_code == 202
    (ref,) = response.json()["refs"]
    (waiting,) = (each for each in site.approver.get("/v1/approvals").json()["calls"] if each["ref"] == ref)
    assert waiting["arguments"] == {"amount": 12, "pin": "**********", "memo": ""}
    with ThreadPoolExecutor() as pool:
        decisions = list(pool.map(site.approver.post, [f"/v1/calls/{ref}/approve"] * 4))
    assert [decision.json()["approver"] for decision in decisions] == ["boss"] * 4
    assert site.submitter.post("/v1/turns?until=decided", json=body).json()["outcome"] == "complete"
    assert site.bank.paid == [Decimal(12)]
    assert site.approver.post(f"/v1/calls/{ref}/deny").json()["code"] == "WRONG_STATE"


def test_the_model_is_told_why_a_call_was_denied(site):
    ref = site.ref(call("refund", amount=13))
    result = site.approver.post(f"/v1/calls/{ref}/deny", json={"reason": "No receipt."}).json()["result"]
    assert result["code"] == "APPROVAL_DENIED" and "No receipt." in result["message"]
    assert site.bank.paid == []


def test_an_unknown_call_is_resolved_with_its_secrets_masked(site):
    ref = site.ref(call("wire", to="resolved"))
    body = {"succeeded": True, "output": {"id": 7, "pin": "1234"}, "note": "On the statement."}
    assert site.approver.post(f"/v1/calls/{ref}/resolve", json=body | {"succeeded": False}).status_code == 422
    result = site.approver.post(f"/v1/calls/{ref}/resolve", json=body).json()["result"]
    assert (result["status"], result["output"]) == ("succeeded", {"id": 7, "pin": "**********"})
    last = site.viewer.get(f"/v1/calls/{ref}/history").json()["events"][-1]
    assert last["detail"] == {"by": "boss", "note": "On the statement."}


def test_a_search_pages_through_every_match_once(site):
    refs = site.post(*(call("echo", n=n) for n in range(5)), conversation="paged")["refs"]
    query, seen = {"conversation": "paged", "limit": 2}, []
    for _ in range(3):
        page = site.viewer.get("/v1/calls", params=query).json()
        seen += [each["ref"] for each in page["calls"]]
        query["after"] = page["next"]
    assert (seen, page["next"]) == (refs[::-1], None)


def test_a_call_has_the_whole_of_an_output_that_was_cut_for_the_model(site):
    (result,) = site.post(call("echo", text="x" * 100_000))["results"]
    assert result["truncated"]
    assert site.submitter.get(f"/v1/calls/{result['ref']}").json()["result"]["output"] == {"text": "x" * 100_000}


def test_a_bulk_call_has_progress_and_items(site):
    ref = site.ref(call("mail_all", count=15))
    progress = site.submitter.get(f"/v1/calls/{ref}/progress").json()
    assert (progress["total"], progress["succeeded"], progress["failures"]["NO_ADDRESS"]["count"]) == (15, 13, 2)
    items = site.submitter.get(f"/v1/calls/{ref}/items?status=failed").json()["items"]
    assert [item["index"] for item in items] == [3, 13]


def test_without_a_worker_the_answer_says_to_send_it_again(new_site):
    client = AsyncClient.on(Broker.private("deserted"), new_site.fleet.settings(patience_seconds=0.2))
    try:
        api = new_site.api(new_site.submitter.secret, new_site.replica(replace(new_site.backend, client=client)))
        response = api.post("/v1/turns", json=submission(call("echo")))
    finally:
        client.close_now()
    assert (response.status_code, response.headers["retry-after"]) == (503, "5")
    assert "memory://" not in json.dumps(response.json())


def test_a_response_that_was_cut_off_before_any_call_says_so(site):
    assert site.post(response=anthropic(stop_reason="max_tokens"))["cut_off"] == "max_tokens"
    assert site.submitter.post("/v1/turns", json=submission(response=[])).is_client_error


def test_an_image_for_bedrock_is_written_as_base64(fleet, tmp_path):
    image = Image.from_bytes(b"\x89PNG")
    fleet.add_tool(name="draw", description="Draw.", schema={}, handler=lambda ctx, args: image)
    with Site(fleet, f"sqlite:///{tmp_path}/ledger.db") as site:
        answer = site.submitter.post("/v1/turns", params={"format": "bedrock"}, json=submission(call("draw")))
    assert image.base64 in json.dumps(answer.json()["messages"])


def test_a_turn_carries_its_metadata(site):
    ref = site.ref(call("echo"), metadata={"locale": "nb", "rate": 0.5})
    assert site.viewer.get(f"/v1/calls/{ref}").json()["metadata"] == {"locale": "nb", "rate": 0.5}
    assert (
        site.submitter.post("/v1/turns", json=submission(call("echo"), metadata={"a": "x" * 9000})).status_code == 422
    )
