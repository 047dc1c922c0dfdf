"""Schemas that a provider would refuse as they are."""

import copy
import json
import re

import jsonschema_rs
import pytest

from tests.formats.sdk_types import ALL_FORMATS, FORMATS, check_tools
from tests.support.turns import USER, one
from toolfleet_contracts import Call, ToolSpec, formats
from toolfleet_contracts.formats.property_names import PropertyNames
from toolfleet_producers.adapters.matching import StoredCall

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def obj(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def nodes(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [node for child in children for node in nodes(child)]


def schema_in(declared):
    keys = ("parameters", "input_schema", "parametersJsonSchema", "json", "inputSchema")
    return [node[key] for node in nodes(declared) for key in keys if key in node][-1]


#: Each schema, with arguments that it allows.
ODD = [
    ({"type": "object"}, [{}, {"a": 1}]),
    (obj(a={"type": "object"}, b={"type": ["array", "null"]}), [{"a": {"x": 1}, "b": [1]}]),
    (obj(a=TEXT, b=TEXT) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": ""}, {"b": ""}]),
    ({"oneOf": [obj("kx", k={"const": 1}, x=TEXT), obj("k", k={"const": 2})]}, [{"k": 1, "x": ""}, {"k": 2}]),
    ({"anyOf": [obj(a=TEXT), obj(b=TEXT)]}, [{"a": ""}, {"b": ""}]),
    ({"allOf": [{"$ref": "#/$defs/A"}, obj("b", b=TEXT)], "$defs": {"A": obj("a", a=NUMBER)}}, [{"a": 1, "b": ""}]),
    ({"$ref": "#/$defs/A", "$defs": {"A": obj(next={"$ref": "#/$defs/A"})}}, [{"next": {"next": {}}}]),
    ({"anyOf": [obj(a=TEXT), obj(b={"$ref": "#/anyOf/0/properties/a"})]}, [{"b": ""}]),
    (obj(at={"type": "array", "prefixItems": [NUMBER, TEXT], "maxItems": 2}), [{"at": [1, ""]}]),
    (obj(at={"type": "array", "items": [NUMBER], "additionalItems": TEXT}), [{"at": [1, "", ""]}]),
]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_an_odd_schema_is_declared_in_a_plain_shape_that_allows_the_same_arguments(format, strict):
    for schema, allowed in ODD:
        spec = ToolSpec(name="t", description="A tool.", parameters=copy.deepcopy(schema))
        declared = formats.named(format).declare([spec], strict)
        if format in FORMATS:
            check_tools(format, declared)
        made = schema_in(declared)
        assert spec.parameters == schema
        assert made["type"] == "object" and "properties" in made
        assert not made.keys() & {"anyOf", "oneOf", "allOf", "$ref"}
        assert all(isinstance(node["items"], dict) for node in nodes(made) if "array" in node.get("type", ()))
        assert all(jsonschema_rs.is_valid(made, arguments) for arguments in allowed), made


def test_what_moves_out_of_the_root_is_still_told_to_the_model():
    spec = ToolSpec(name="t", description="A tool.", parameters=ODD[3][0])
    made = schema_in(formats.named("anthropic").declare([spec], False))
    assert (made["properties"]["k"], made["required"]) == ({"anyOf": [{"const": 1}, {"const": 2}]}, ["k"])
    assert '"required": ["k", "x"]' in made["description"]


def test_an_ollama_property_keeps_its_type_without_the_keywords_that_the_client_drops():
    speed = {"anyOf": [{"$ref": "#/$defs/Speed"}, {"type": "null"}], "default": None}
    schema = obj(speed=speed) | {"$defs": {"Speed": TEXT | {"enum": ["slow"]}}}
    made = schema_in(formats.named("ollama").declare([ToolSpec(name="t", description="T.", parameters=schema)], False))
    assert made["properties"]["speed"] == {
        "type": ["string", "null"],
        "enum": ["slow"],
        "description": "(default: null)",
    }


def test_a_property_is_declared_under_an_alias_and_checked_under_its_name(fleet):
    names = ["filter[x]", "filter_x", "$top", "城市", "n" * 70]
    schema = obj(names, **dict.fromkeys(names, NUMBER)) | {"additionalProperties": False}
    fleet.add_tool(name="find", description="Find.", schema=schema, handler=lambda ctx, args: args, effect="read")
    with fleet.testing() as client:
        for format in ("anthropic", "bedrock", "gemini", "vercel-ai"):
            made = schema_in(client.tools(USER, format=format))
            assert all(re.fullmatch(r"[A-Za-z0-9_]{1,64}", name) for name in made["properties"])
            sent = {name: n for n, name in enumerate(made["required"])}
            assert one(client, Call("find", sent)).output == {name: n for n, name in enumerate(names)}
        assert "filter[x]" in one(client, Call("find", sent | {made["required"][0]: []})).message
        assert one(client, Call("find", sent | {"$top": 9})).code == "INVALID_JSON"


def test_an_alias_is_restored_only_where_the_schema_has_the_property():
    rows = {"type": "array", "items": {"$ref": "#/$defs/Row"}}
    names = PropertyNames(obj(rows=rows, free={"type": "object"}) | {"$defs": {"Row": obj(**{"$top": NUMBER})}})
    text = '{"free": {"top": 1}, "rows": [{"top": 1.10}, {"top": "top"}], "top": "\\"top\\":"}'
    assert names.restored(text) == text.replace('{"top": 1.10', '{"$top": 1.10').replace('{"top": "t', '{"$top": "t')
    assert names.restored(json.dumps(text)) == json.dumps(names.restored(text))
    assert '"$top":' not in json.dumps(names.declared())


def test_an_adapter_does_not_take_a_call_with_aliases_for_another_than_the_stored_one():
    stored = StoredCall("a", "find", {"$top": 1, "page": 2})
    assert stored.may_be(Call("find", {"top": 1, "page": 2}, "a"))
    assert not stored.may_be(Call("find", {"top": 1, "page": 3}, "a"))
