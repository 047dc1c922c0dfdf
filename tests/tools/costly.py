"""Tools whose arguments are costly to check. Run as a program, it judges hostile turns under a cap on memory."""

import json
import re
import resource
import time
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated, Literal

from pydantic import BaseModel, Field, field_validator

from tests.support.turns import USER
from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.messages import Submit
from toolfleet_workers import Fleet
from toolfleet_workers.admission import Admission

leaves_converted = []


class Leaf(BaseModel):
    op: Literal["eq"]
    value: str

    @field_validator("value")
    @classmethod
    def known(cls, value):
        leaves_converted.append(value)
        if value == "unknown":
            raise ValueError("no such value")
        return value


class And(BaseModel):
    op: Literal["and"]
    args: list["Plain"]


class Or(BaseModel):
    op: Literal["or"] = "or"
    args: list["Plain"]


class TaggedGroup(BaseModel):
    op: Literal["and", "or"]
    args: list["Tagged"]


class Group(BaseModel):
    op: str
    args: list["Ambiguous"]


class WeightedGroup(BaseModel):
    op: str
    args: list["Ambiguous"]
    weight: int = 1


class Options(BaseModel):
    size: int = 1


Plain = And | Or | Leaf
Tagged = Annotated[TaggedGroup | Leaf, Field(discriminator="op")]
Ambiguous = Group | WeightedGroup | Leaf


def taking(annotation):
    def tool(x):
        """Take it."""

    tool.__annotations__ = {"x": annotation}
    return tool


def nested(value, depth):
    where = {"op": "eq", "value": value}
    for level in range(depth):
        where = {"args": [where], "op": ("and", "or")[level % 2]}
    return where


#: By name: a type or a JSON Schema, the value, how many calls send it, and what the first call is told.
HOSTILE = {
    "filter": (Plain, lambda: nested(3, 30), 300, "args[0].value` must be of type string"),
    "wrong items": (list[int], lambda: [""] * 340_000, 1, "`x[0]` must be of type integer"),
    "wrong for pydantic": (list[Decimal], lambda: ["x"] * 250_000, 1, "`x[0]` is invalid"),
    "empty objects": (list[Options], lambda: [{}] * 340_000, 1, "too long"),
    "colliding hashes": (set[int], lambda: [(2**61 - 1) * n for n in range(40_000)], 1, "too long"),
    "unique": ({"uniqueItems": True}, lambda: [2**64 + n % 30_000 for n in range(30_001)], 1, "same item twice"),
    "look-ahead": ({"pattern": r"(?=.*[A-Z])(?=.*\d).{8,}"}, lambda: "a" * 30_000, 30, "`x` would take too long"),
    "names": ({"patternProperties": {"^(?=a)(a|aa)+$": {}}}, lambda: {"a" * 70 + "!": 1}, 1, "`x` would take too long"),
    "python's re": (Annotated[str, Field(pattern=re.compile("^(a|aa)+b|^a*$"))], lambda: "a" * 70, 1, "too long"),
    "secrets": ({"writeOnly": True}, lambda: [f"s{n}" for n in range(50_000)], 1, "too long"),
}


def judge(kind, value, calls):
    fleet = Fleet("costly")
    if isinstance(kind, dict):
        fleet.add_tool(name="tool", description="Take it.", schema={"properties": {"x": kind}}, handler=print)
    else:
        fleet.tool(taking(kind))
    text = json.dumps({"x": value}, separators=(",", ":"))
    proposed = [ProposedCall(id=str(n), name="tool", arguments=text) for n in range(calls)]
    request = Submit(id="1", actor=USER, conversation="c", turn="t", calls=proposed)
    return Admission(fleet.registry, fleet.settings(), SimpleNamespace(deps=None), None).validate(request).calls


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
    for name, (kind, make, calls, _) in HOSTILE.items():
        value, started, peak = make(), time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        first, *_ = judge(kind, value, calls)
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
        print(json.dumps([name, first.refusal.message, time.process_time() - started, grown / 1024]))
