"""Refusing arguments costs no more than accepting them."""

import json
import random
import subprocess
import sys
from datetime import date
from pathlib import Path

import pytest
from pydantic import BaseModel, Field, ValidationError, create_model

from tests.tools.costly import HOSTILE, Ambiguous, Leaf, Options, Plain, Tagged, judge, leaves_converted, nested
from toolfleet_contracts.budget import Budget
from toolfleet_contracts.codes import Refused
from toolfleet_workers.tools.canonical import normalize
from toolfleet_workers.tools.conversion import Converter


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's figures for memory.")
def test_hostile_turns_are_judged_under_a_cap_on_memory_and_processor_time():
    command = [sys.executable, "-m", "tests.tools.costly"]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()
    assert len(lines) == len(HOSTILE)
    for name, message, processor_seconds, megabytes in map(json.loads, lines):
        assert HOSTILE[name][3] in message, name
        assert processor_seconds < 2 and megabytes < 100, name


@pytest.mark.parametrize("kind", [Plain, Tagged, Ambiguous], ids=["plain", "tagged", "ambiguous"])
@pytest.mark.parametrize("value", ["known", "unknown"])
def test_the_leaf_of_a_deep_union_is_not_converted_again_for_each_level(kind, value):
    leaves_converted.clear()
    (call,) = judge(kind, nested(value, 30), 1)
    assert 1 <= len(leaves_converted) <= (4 if kind is Ambiguous else 1)
    told = f"`x.{'args[0].' * 30}value` is invalid: Value error, no such value."
    assert (call.refusal and call.refusal.message) == (told if value == "unknown" else None)


class Dated(BaseModel):
    value: date | str
    like_a_core_schema: dict = Field({"type": "definition-ref"})


def any_filter(chance, depth):
    if not depth or chance.random() < 0.2:
        return chance.choice([nested("a", 0)] * 5 + [nested("unknown", 0), {"value": "2026-01-02"}, {}, "a", [1]])
    group = {"op": chance.choice(["and", "or"]), "args": [any_filter(chance, depth - 1) for _ in range(2)]}
    return chance.choice([group, group, group | {"weight": 2}, {"args": group["args"]}])


@pytest.mark.parametrize("kind", [Plain, Tagged, Ambiguous, Leaf | Dated | Options | list[int] | set[int] | str])
def test_the_guards_change_nothing_of_what_pydantic_accepts_or_builds(kind):
    chance, model, accepted = random.Random(0), create_model("Arguments", x=(kind, ...)), set()
    converter = Converter(model)
    for _ in range(300):
        parsed = {"x": any_filter(chance, chance.randrange(4))}
        try:
            expected = model.model_validate_json(json.dumps(parsed), strict=False)
        except ValidationError:
            with pytest.raises(Refused):
                converter.convert(json.dumps(parsed), parsed, Budget())
            accepted.add(False)
        else:
            assert converter.convert(json.dumps(parsed), parsed, Budget()) == expected, parsed
            assert normalize(expected) == normalize(dict(expected))
            accepted.add(True)
    assert True in accepted


def test_an_ordinary_look_ahead_still_works():
    rule = {"type": "string", "pattern": r"^(?=.*[A-Z])(?=.*\d).{8,}$"}
    assert judge(rule, "Passw0rd" * 1000, 1)[0].refusal is None
    assert "`x` must match the pattern" in judge(rule, "password", 1)[0].refusal.message
