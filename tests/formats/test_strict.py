import copy
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from openai.lib._pydantic import _ensure_strict_json_schema
from pydantic import BaseModel, Field

from tests.support.corpus import corpus_lines
from tests.support.turns import USER, call, one
from toolfleet_contracts import ToolSpec, formats
from toolfleet_contracts.formats import strict
from toolfleet_contracts.schemas import Schema


class Address(BaseModel):
    street: str
    floor: int = 0


class Tree(BaseModel):
    children: list["Tree"]


def obj(**properties):
    return {"type": "object", "properties": properties}


def test_what_strict_mode_makes_a_model_send_is_accepted(fleet):
    @fleet.tool
    def ship(
        to: Annotated[Address, Field(description="Where.")],
        price: Decimal,
        speed: Literal["slow", "fast"] = "slow",
        note: Annotated[str, Field(max_length=3)] = "",
    ):
        """Ship."""
        return [to.floor, speed]

    with fleet.testing() as client:
        (declared,) = client.tools(USER, format="openai-responses", strict=True)
        schema = declared["parameters"]
        assert declared["strict"] is True
        assert _ensure_strict_json_schema(copy.deepcopy(schema), path=(), root=schema) == schema
        sent = {"to": {"street": "x", "floor": None}, "price": 1, "speed": None, "note": None}
        assert Schema(schema).check(sent) is False
        assert one(client, call("ship", **sent)).output == [0, "slow"]
        assert "maxLength: 3" in schema["properties"]["note"]["description"]
        assert one(client, call("ship", **sent | {"note": "long"})).code == "INVALID_ARGUMENTS"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        obj(tags={"type": "object", "additionalProperties": {"type": "string"}}),
        obj(anything={}),
        obj(things={"type": "array"}),
        obj(both={"allOf": [{"type": "string"}]}),
        obj() | {"anyOf": [{"required": ["a"]}]},
    ],
)
def test_a_shape_that_strict_mode_cannot_express_is_declared_without_it(schema):
    spec = ToolSpec(name="t", description="A tool.", parameters=schema)
    (chat,) = formats.named("openai-chat").declare([spec], True)
    (plain,) = formats.named("openai-chat").declare([spec], False)
    assert chat["function"] == plain["function"] | {"strict": False}
    assert formats.named("anthropic").declare([spec], True) == formats.named("anthropic").declare([spec], False)


def test_anthropic_takes_no_bounds_no_recursion_and_only_so_much_in_a_request():
    (reduced,) = strict.for_anthropic([obj(n={"type": "integer", "maximum": 9})])
    assert reduced["properties"]["n"] == {"type": "integer", "description": "(maximum: 9)"}
    recursive = obj(tree={"$ref": "#/$defs/Tree"}) | {"$defs": Tree.model_json_schema()["$defs"]}
    assert strict.for_anthropic([recursive]) == [None] and strict.for_openai(recursive)
    assert sum(map(bool, strict.for_anthropic([obj()] * 25))) == 20
    assert sum(map(bool, strict.for_anthropic([obj(a={"type": "string"}, b={"type": "string"})] * 20))) == 12


def test_real_schemas_are_strict_by_the_sdks_own_rules_and_are_left_unchanged():
    schemas = [
        tool.get("function", tool)["parameters"] for line in corpus_lines("bfcl_calls.jsonl") for tool in line["tools"]
    ]
    before = copy.deepcopy(schemas)
    reduced = list(filter(None, map(strict.for_openai, schemas)))
    assert len(reduced) > 0.9 * len(schemas) and schemas == before
    for schema in reduced:
        assert _ensure_strict_json_schema(copy.deepcopy(schema), path=(), root=schema) == schema


@pytest.mark.parametrize(
    ("field", "stays_strict"),
    [
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}], "default": None}, True),
        ({"type": "boolean", "default": True}, True),
        ({"enum": ["a", "b"]}, True),
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}], "default": True}, False),
        ({"type": ["string", "null"]}, False),
        ({"enum": ["a", None], "default": "a"}, False),
        ({"$ref": "#/$defs/Maybe", "default": 1}, False),
    ],
)
def test_null_stands_for_a_field_that_is_left_out_only_where_that_gives_its_default(field, stays_strict):
    inner = {"type": "object", "properties": {"notify": field}}
    for properties in (inner["properties"], {"options": inner}):
        schema = {"type": "object", "properties": properties, "$defs": {"Maybe": {"type": ["integer", "null"]}}}
        (declared,) = formats.named("openai-chat").declare(
            [ToolSpec(name="t", description="T.", parameters=schema)], True
        )
        assert declared["function"].get("strict", False) is stays_strict
