import io
import json
import os
import pty
import signal
import subprocess
from collections import Counter

import pytest

from tests.apps.counter import entries
from tests.formats.wire import stream, whole
from tests.support.processes import COMMAND, environment, toolfleet
from tests.support.servers import wait_until
from toolfleet_workers.cli.turn_files import read_turns

APP = "tests.apps.counter:fleet"
ACTOR = {"tenant": "acme", "id": "u-1"}


def line(name, tool="write", conversation=None, until="", **fields):
    arguments = {"name": name} | ({"until": until} if until else {})
    body = {} if "response" in fields else {"calls": [{"name": tool, "arguments": arguments}]}
    return json.dumps({"conversation": conversation or name, "turn": name, "actor": ACTOR} | body | fields)


def write(folder, *lines):
    (folder / "turns.jsonl").write_bytes(b"".join((x if isinstance(x, bytes) else x.encode()) + b"\n" for x in lines))


def run(folder, *options, app=APP, **variables):
    done = toolfleet("run", "--app", app, "turns.jsonl", *options, cwd=folder, FOLDER=folder, **variables)
    done.records = [json.loads(text) for text in done.stdout.splitlines()]
    return done


def names(folder):
    return [entry["name"] for entry in entries(folder)]


@pytest.fixture
def launch(tmp_path):
    started = []

    def launch(*arguments, variables=None, **pipes):
        command = [*COMMAND, "run", "--app", APP, *arguments]
        env = environment(**{"FOLDER": tmp_path, "TOOLFLEET_LEASE_SECONDS": 2} | (variables or {}))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | pipes
        started.append(subprocess.Popen(command, cwd=tmp_path, env=env, text=True, **pipes))
        return started[-1]

    yield launch
    for process in started:
        with process:
            process.kill()


def test_results_come_in_the_files_order_and_a_second_run_repeats_nothing(tmp_path):
    streamed = line("s", response=stream("anthropic", [("id-1", "write", '{"name":"s"}')]))
    lines = ["\ufeff" + line("a", conversation="c") + "\r", "", " \r", line("b", conversation="c"), "\ufeff" + streamed]
    write(tmp_path, *lines)
    first, second = run(tmp_path), run(tmp_path)
    assert (first.returncode, second.returncode) == (0, 0)
    assert [(r["line"], r["replayed"]) for r in first.records] == [(1, False), (4, False), (5, False)]
    assert first.records[2]["messages"][0]["content"][0]["tool_use_id"] == "id-1"
    assert [r["results"] for r in second.records] == [r["results"] for r in first.records]
    assert "3 turns (3 replayed), 0 bad lines. 3 calls: 3 succeeded." in second.stderr
    assert [name for name in names(tmp_path) if name != "s"] == ["a", "b"]


def test_a_bad_line_is_reported_by_number_and_the_rest_go_on(tmp_path):
    bad = {
        line("cut")[:-9]: "not one whole JSON object",
        b'{"conversation": "caf\xe9"}': "not UTF-8",
        "[]": "not a JSON object",
        line("x", dryrun=True): "dryrun",
        line("x", turn=1.0): "turn: must be a string, or a whole number",
        line("x", merge="most"): "most",
        line("x", conversation="a\nb"): "conversation",
        line("x", conversation="\ud800"): "conversation",
        line("x", actor={"tenant": "acme"}): "actor.id",
        line("x", response={"hello": 1}): "Accepted",
        line("x")[:-1] + ', "turn": 2}': "twice",
        line("x" * 3000, conversation="c", turn=1): "longer than",
        "[" * 1500: "nested too deeply",
        line("other", conversation="a", turn="a"): "",
    }
    write(tmp_path, line("a"), *bad, line("z"))
    done = run(tmp_path, TOOLFLEET_MAX_TURN_BYTES=500)
    assert (done.returncode, sorted(names(tmp_path))) == (3, ["a", "z"])
    for number, (record, expected) in enumerate(zip(done.records[1:-1], bad.values(), strict=True), 2):
        assert record["line"] == number and expected in record["error"] and f"Line {number}: " in done.stderr


@pytest.mark.parametrize(("tools", "status"), [(["write", "absent"], 4), (["absent", "approved"], 5), ([], 0)])
def test_the_exit_status_tells_how_the_calls_ended(tmp_path, tools, status):
    write(tmp_path, *(line(tool, tool) for tool in tools))
    assert run(tmp_path).returncode == status


def test_batch_api_output_is_read_as_downloaded(tmp_path):
    def body(format, name):
        return whole(format, [("call_1", "write", json.dumps({"name": name}))]) | {"id": f"id-{name}"}

    def openai(custom_id, status, body):
        return {
            "id": "batch_req_1",
            "custom_id": custom_id,
            "response": {"status_code": status, "body": body},
            "error": None,
        }

    refusal = {"type": "error", "error": {"type": "invalid_request_error", "message": "Too long."}}
    lines = [
        openai("r1", 200, body("openai-chat", "a")),
        openai("r1", 200, body("openai-responses", "b")),  # the same custom_id in another batch
        {"custom_id": "r3", "result": {"type": "succeeded", "message": body("anthropic", "c")}},
        openai("r4", 429, {"error": {"code": "rate_limit", "message": "Slow down."}}),
        {
            "id": "batch_req_5",
            "custom_id": "r5",
            "response": None,
            "error": {"code": "batch_expired", "message": "Late."},
        },
        {"custom_id": "r6", "result": {"type": "errored", "error": refusal}},
        {"custom_id": "r7", "result": {"type": "expired"}},
        {"custom_id": "r8", "method": "POST", "body": {}},
    ]
    write(tmp_path, *map(json.dumps, lines))
    assert "give --tenant and --actor" in run(tmp_path).records[0]["error"]
    write(tmp_path, *map(json.dumps, lines * 2))
    done = run(tmp_path, "--tenant", "acme", "--actor", "u-1")
    assert (done.returncode, sorted(names(tmp_path))) == (3, ["a", "b", "c"])
    assert [record["custom_id"] for record in done.records] == [each["custom_id"] for each in lines * 2]
    reasons = ["429", "batch_expired", "Too long.", "expired", "not its input"]
    assert all(reason in record["error"] for reason, record in zip(reasons, done.records[3:8], strict=True))


def test_what_tools_print_is_not_a_result_and_images_are_written_as_base64(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import os, toolfleet_contracts, toolfleet_workers\n"
        "fleet = toolfleet_workers.Fleet('noisy')\n"
        "@fleet.tool(description='Take a photo.')\n"
        "def photo():\n"
        "    print('noise'), os.write(1, b'more noise')\n"
        "    return toolfleet_contracts.Image.from_bytes(b'png')\n"
    )
    write(tmp_path, line("a", response=whole("bedrock", [("t", "photo", "{}")])))
    (record,) = run(tmp_path, app="noisy:fleet").records
    assert record["messages"][0]["content"][0]["toolResult"]["content"][1]["image"]["source"] == {"bytes": "cG5n"}


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_run_after_an_interruption_repeats_no_effect(tmp_path, launch, how):
    write(tmp_path, *(line(f"n{n}", conversation="c", until="gate" if n == 5 else "") for n in range(30)))
    process = launch("turns.jsonl")
    wait_until(lambda: "n5" in names(tmp_path), 60, "the run to be halfway")
    process.send_signal(how)
    if how != signal.SIGKILL:
        assert "Interrupted" in process.stderr.readline()
        (tmp_path / "gate").touch()
    assert process.wait(60) == (130 if how != signal.SIGKILL else -how)
    again = run(tmp_path, TOOLFLEET_LEASE_SECONDS=2)
    assert names(tmp_path) == [f"n{n}" for n in range(30)]
    statuses = Counter(record["results"][0]["status"] for record in again.records)
    assert statuses == ({"succeeded": 30} if how != signal.SIGKILL else {"succeeded": 29, "unknown": 1})


def test_a_pipe_is_answered_as_it_comes_and_read_no_further_ahead_than_there_is_room(tmp_path, launch):
    process = launch("-", "--parallel", "2", stdin=subprocess.PIPE)
    print(line("a"), file=process.stdin, flush=True)
    assert json.loads(process.stdout.readline())["outcome"] == "complete"
    print(line("b", until="gate"), line("c"), line("d"), sep="\n", file=process.stdin, flush=True)
    wait_until(lambda: {"b", "c"} <= set(names(tmp_path)), 60, "two turns to start")
    assert "d" not in names(tmp_path)
    (tmp_path / "gate").touch()
    assert len(process.communicate(timeout=60)[0].splitlines()) == 3


def test_an_overlong_line_is_never_held_whole():
    class Watched(io.StringIO):
        def readline(self, size):
            assert size <= 201
            return super().readline(size)

    long, good = read_turns(Watched("x" * 10_000 + "\n" + line("a")), 200)
    assert ("longer than" in long.fault, good.number, good.fault) == (True, 2, None)


def test_a_terminal_gets_a_progress_bar_and_the_results_stay_on_standard_output(tmp_path, launch):
    write(tmp_path, line("a"), line("b", until="gate"))
    screen, terminal = pty.openpty()
    process = launch("turns.jsonl", stderr=terminal, variables={"TERM": "xterm"})
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        seen = b""
        while b"1 turns" not in seen:
            seen += shown.read(4096)
        (tmp_path / "gate").touch()
        assert b"%" in seen and len(process.communicate(timeout=60)[0].splitlines()) == 2


def test_with_a_broker_workers_run_the_file_and_a_killed_run_loses_nothing(tmp_path, deploy, launch):
    deployment = deploy(APP)
    write(tmp_path, *(line(f"n{n}", conversation="c", until="gate" if n == 3 else "") for n in range(10)))
    assert deployment.cli("run", "turns.jsonl", "--ledger", "x.db").returncode == 2
    assert deployment.cli("run", "turns.jsonl", TOOLFLEET_PATIENCE_SECONDS=0.3).returncode == 6
    worker = deployment.worker()
    process = launch("turns.jsonl", variables=deployment.variables)
    wait_until(lambda: "n3" in names(tmp_path), 60, "the run to be halfway")
    process.kill()
    (tmp_path / "gate").touch()
    assert deployment.cli("run", "turns.jsonl").returncode == 0
    assert [(entry["name"], entry["pid"]) for entry in entries(tmp_path)] == [(f"n{n}", worker.pid) for n in range(10)]


def test_a_response_that_was_cut_off_before_any_call_is_not_a_success(tmp_path):
    write(tmp_path, line("a", response={"choices": [{"finish_reason": "length", "message": {"content": "I will"}}]}))
    done = run(tmp_path)
    assert (done.returncode, done.records[0]["cut_off"]) == (4, "length")
