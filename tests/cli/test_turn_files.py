"""Files of turns as people save and type them."""

import io
import json

import pytest

from toolfleet_contracts import Actor
from toolfleet_workers.cli.turn_files import read_turns

TURNS = [
    {"conversation": "c", "turn": n, "calls": [{"name": "pay", "arguments": {"note": '# "]} \\', "amount": n}}]}
    for n in (1, 2)
]
ONE, TWO = map(json.dumps, TURNS)


def read(text, longest=10_000):
    lines = read_turns(io.StringIO(text), longest, Actor(tenant="acme", id="u-1"))
    return [line.fault or (line.options["turn"], line.response.calls[0].arguments) for line in lines]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(TURNS),
        json.dumps(TURNS, indent=2),
        "\n".join(json.dumps(turn, indent="\t") for turn in TURNS),
        f"[\n{ONE},\n{TWO}\n]\n",
        f"[{ONE},\n {TWO}]",
        f"{ONE}{TWO}",
        f"```jsonl\n# payments\n{ONE}\n// {ONE}\n{TWO}\n```\n",
        ONE.replace(', "calls"', ',\n"calls"') + "\n" + TWO,
    ],
)
def test_other_layouts_read_as_json_lines_do(text):
    assert read(text) == read(f"{ONE}\n{TWO}\n")
    assert [(turn, json.loads(given)["amount"]) for turn, given in read(text)] == [(1, 1), (2, 2)]


def test_a_turn_that_is_cut_anywhere_spoils_no_other():
    for length in range(1, len(ONE)):
        fault, whole = read(f"{ONE[:length]}\n{TWO}\n")
        assert fault.startswith("not one whole JSON object") and whole == read(TWO)[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ONE[:-1] + ",}", "trailing comma"),
        (repr(TURNS[0]), "single or curly quotes"),
        (ONE[:-1] + ', "dry_run": True}', "Python's True"),
        (ONE + " # first", "comment"),
        ("conversation,turn", "not JSON"),
        (ONE[:-1], "cut short"),
    ],
)
def test_a_bad_line_names_its_cause(text, cause):
    (fault,) = read(text)
    assert cause in fault


def test_an_indented_turn_that_is_too_long_is_one_fault():
    fault, whole = read(json.dumps(TURNS[0] | {"merge": ["x"] * 100}, indent=2) + "\n" + TWO, 300)
    assert "longer than" in fault and whole == read(TWO)[0]


def test_a_long_amount_keeps_its_digits():
    ((_, arguments),) = read(ONE.replace('"amount": 1', '"amount": 12345678901234567.89'))
    assert arguments.endswith('"amount":12345678901234567.89}')
