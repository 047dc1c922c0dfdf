"""Reading documents, and the tools that come of them. No request is sent here."""

import json
import subprocess
import sys

import pytest
import yaml

from tests.openapi.mock_api import STRING, document, operation, parameter, record, ref
from tests.support.processes import toolfleet
from toolfleet_contracts import ConfigurationError, formats
from toolfleet_contracts.codes import Refused
from toolfleet_workers import Fleet
from toolfleet_workers.openapi import yaml_data

URL = "http://127.0.0.1"


def mounted(source, **options):
    return Fleet("shop").mount_openapi(source, **{"base_url": URL} | options)


def tool_for(body, **schemas):
    tool = mounted(document({"/a": {"post": operation("a", body=body)}}, schemas=schemas))["a"]
    for format in formats.FORMATS.values():
        assert len(json.dumps([format.declare([tool.spec()], strict) for strict in (False, True)])) < 150_000
    return tool


def takes(tool, body):
    try:
        return not tool.signature.schema.check({"body": body})
    except Refused:
        return False


def declared(tool):
    return tool.spec().parameters["properties"]["body"]


def test_yaml_is_read_as_json_data():
    text = """\ufeff%YAML 1.1\r
---
words: [on, no, y, =, 2024-01-31, 2024-13-45T00:00:00Z, 12:30, 010, .inf, !!str 1, "true"]
values: [true, null, ~, 1, -1.5, 1e3]
200: &shared {on: 1, null: 2}
merged: {<<: *shared, on: 3, "<<": 4}
"""
    assert yaml_data.parse(text.encode()) == {
        "words": ["on", "no", "y", "=", "2024-01-31", "2024-13-45T00:00:00Z", "12:30", "010", ".inf", "1", "true"],
        "values": [True, None, None, 1, -1.5, 1000.0],
        "200": {"on": 1, "null": 2},
        "merged": {"on": 3, "null": 2, "<<": 4},
    }


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("a.yaml", b"swagger: '2.0'\npaths: {}", "is Swagger 2.0.*Convert it"),
        ("a.yaml", b"openapi: 4.0.0", "is OpenAPI 4.0.0"),
        ("a.yaml", b"openapi: 3.1\nwebhooks: {}", "no operations"),
        ("a.yaml", b"", "no `openapi` field"),
        ("a.yaml", b"a: 1\n b: [", "line 2"),
        ("a.yaml", b"a: 1\n---\nb: 1", "several documents"),
        ("a.yaml", b"a: *nothing", "alias"),
        ("a.yaml", b"a: 1\nb: caf\xe9", "line 2 is not UTF-8"),
        ("a.yaml", b"a: " + b"[" * 5000, "nest"),
        ("a.json", b'{"openapi": "3.0.0",\n}', "line 2"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_mounted_says_why(tmp_path, name, content, told):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigurationError, match=told):
        mounted(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("write", [json.dumps, yaml.safe_dump])
def test_a_file_may_have_a_byte_order_mark(tmp_path, encoding, write):
    (tmp_path / "api").write_text(write(document({"/a": {"get": {"summary": "Café"}}})), encoding)
    assert mounted(str(tmp_path / "api"))["GET /a"].description == "Café"


def test_aliases_that_multiply_cost_nothing(tmp_path):
    levels = [f"  s{n}: &s{n} {{properties: {{a: *s{n - 1}, b: *s{n - 1}}}, allOf: [*s{n - 1}]}}" for n in range(1, 60)]
    levels += [f"  v{n}: &v{n} [*v{n - 1}, *v{n - 1}]" for n in range(1, 60)]
    schema = "&top {properties: {deep: *s59, again: *top, wide: {enum: *v59, default: *v59}}}"
    paths = "paths: {/a: {post: {requestBody: {content: {application/json: {schema: " + schema + "}}}}}}"
    lines = ["openapi: 3.0.0", "x-parts:", "  s0: &s0 {}", "  v0: &v0 [1]", *levels, paths]
    (tmp_path / "a.yaml").write_text("\n".join(lines))
    (tool,) = mounted(tmp_path / "a.yaml").values()
    assert len(tool.spec().model_dump_json()) < 30_000
    assert (takes(tool, {"again": {"deep": {"a": {}}}}), takes(tool, {"again": {"deep": 1}})) == (True, False)


def test_openapis_own_keywords_become_json_schema():
    base = record(["id", "name"], id=ref("Id"), name=STRING) | {"additionalProperties": False}
    own = record(
        ["size"],
        name={"maxLength": 3},
        size={"type": "number", "minimum": 0, "exclusiveMinimum": True, "example": 1, "x-note": 1},
        kind={"type": "string", "enum": ["a", 2], "nullable": True},
        friend={"allOf": [ref("Pet")], "nullable": True, "description": "Its friend."},
        odd={"type": "Text", "required": True, "pattern": "(?<", "minLength": "1", "items": None},
        nullable=STRING,
    )
    tool = tool_for(ref("Pet"), Pet={"allOf": [ref("Base"), own]}, Base=base, Id={"readOnly": True})
    pet = {"name": "Rex", "size": 1}
    for more in ({}, {"kind": None, "friend": None}, {"kind": "2", "odd": 1, "nullable": "x"}, {"friend": pet}):
        assert takes(tool, pet | more), more
    for more in ({"id": 1}, {"size": 0}, {"name": "Rexy"}, {"name": 1}, {"kind": "b"}, {"friend": {"size": 1}}):
        assert not takes(tool, pet | more), more


def test_keywords_that_are_written_loosely_still_count():
    body = record(
        count={"type": "integer", "maximum": "5", "enum": ["1", "9"]},
        tags={"type": "array", "enum": ["a", "b"], "maxItems": 1.0},
        pin={"type": "string", "writeOnly": "yes"},
    )
    tool = tool_for(body)
    assert (takes(tool, {"count": 1, "tags": ["a"]}), tool.secrets) == (True, {"pin"})
    assert not any(takes(tool, each) for each in ({"count": 9}, {"count": 2}, {"tags": ["a", "b"]}))


def test_a_dict_from_pyyaml_may_hold_dates_and_number_keys():
    schema = yaml.safe_load("{properties: {1: {enum: [2024-01-31], default: 2024-01-31}}, required: [1]}")
    assert takes(tool_for(schema), {"1": "2024-01-31"})


def test_circles_with_no_property_between_are_cut():
    pet = record(["name"], name=STRING) | {"oneOf": [ref("Cat"), ref("Dog")]}
    kinds = {
        name: {"allOf": [ref("Pet"), record([field], **{field: STRING})]}
        for name, field in [("Cat", "c"), ("Dog", "d")]
    }
    loops = {"A": {"anyOf": [ref("B"), STRING]}, "B": {"anyOf": [ref("A")]}, "Self": ref("Self")}
    tool = tool_for(record(pet=ref("Pet"), cat=ref("Cat"), a=ref("A"), self=ref("Self")), Pet=pet, **kinds, **loops)
    assert takes(tool, {"pet": {"name": "x", "d": "x"}, "cat": {"name": "x", "c": "x"}, "a": "x", "self": 1})
    assert not any(takes(tool, body) for body in ({"pet": {"name": "x"}}, {"cat": {"c": "x"}}))


def test_a_huge_web_of_schemas_is_declared_from_the_top_and_keeps_its_secrets():
    web = {f"S{n}": record(**{f"to{m}": ref(f"S{(n * 5 + m) % 3000}") for m in range(1, 6)}) for n in range(3000)}
    web["S2999"]["properties"]["pin"] = {"type": "string", "format": "password"}
    tool = tool_for(record(["first"], first=ref("S0")), **web)
    text = tool.spec().model_dump_json()
    assert (len(text) < 30_000, "pin" in text, tool.secrets) == (True, False, {"pin"})
    deep = {}
    for _ in range(12):
        deep = {"to3": deep}
    assert (takes(tool, {"first": deep}), takes(tool, {"first": {"to1": 1}})) == (True, False)


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    chain = {f"S{n}": [record(next=ref(f"S{n + 1}")), {"anyOf": [ref(f"S{n + 1}")]}][n % 2] for n in range(3000)}
    assert takes(tool_for(ref("S0"), **chain, S3000=STRING), {"next": {}})


def test_a_schema_is_written_in_place_unless_it_is_shared():
    address = record(city=STRING)
    assert declared(tool_for(record(to=ref("Address")), Address=address))["properties"]["to"]["type"] == "object"
    twice = declared(tool_for(record(to=ref("Address"), bill=ref("Address") | {"description": "B"}), Address=address))
    assert twice["properties"]["bill"] == {"$ref": "#/$defs/Address", "description": "B"}


def test_an_operation_that_cannot_be_a_tool_is_skipped_and_nothing_is_fetched(api, caplog):
    outside = {"$ref": f"{api.url}/schemas.json#/Pet"}
    operations = [
        operation("fine", body=record(id=outside | {"readOnly": True}), responses={"200": outside}),
        operation("external", body=record(a=ref("Wrapper"))),
        operation("also_external", body=ref("Wrapper")),
        operation("dangling", {"$ref": "#/components/parameters/gone"}),
        operation("xml", body=record(a=STRING), media="application/xml"),
        operation("old", parameter("a", "formData")),
    ]
    paths = {f"/{n}": {"post": each} for n, each in enumerate(operations)} | {"/far": {"$ref": "far.yaml"}, "/no": None}
    tools = mounted(document(paths, schemas={"Wrapper": record(pet=outside, again=ref("Wrapper"))}))
    told = {"/far": "not fetched", "external": "not fetched", "also_external": "not fetched", "dangling": "lacks"}
    told |= {"xml": "application/xml", "old": "formData"}
    assert (list(tools), list(tools.skipped), api.requests) == (["fine"], list(told), [])
    for name, word in told.items():
        assert word in tools.skipped[name]
        assert name in caplog.text


def test_names_never_collide_and_do_not_depend_on_order_or_only():
    ids = ["a.b", "a/b", "a_b", "twice", "twice", "退款", "付款", "x" * 70 + "1", "x" * 70 + "2", "get_users_id"]
    paths = {f"/{n}": {"get": operation(name)} for n, name in enumerate(ids)} | {"/users/{id}": {"get": {}, "put": {}}}
    names = {key: tool.name for key, tool in mounted(document(paths), prefix="p_").items()}
    assert len(set(names.values())) == 12
    assert (names["a_b"], names["PUT /users/{id}"], names["GET /3"][:8]) == ("p_a_b", "p_put_users_id", "p_twice_")
    assert names["退款"] == "p_get_5"
    backwards = document(dict(reversed(paths.items())))
    for key, name in names.items():
        assert mounted(backwards, prefix="p_", only=[key])[key].name == name
    with pytest.raises(ValueError, match="GET /3, GET /4"):
        mounted(backwards | {"paths": paths}, tools={"twice": {"roles": {"boss"}}})


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"tools": {"refnd": {"approval": True}}}, "no operation 'refnd'.*refund"),
        ({"only": "refund"}, "list of names"),
        ({"tools": {"refund": {"key": "{order}"}}}, "'order', which is not one of its arguments"),
        ({"isolation": "process"}, "neither batch"),
        ({"auth": {"Authorization": "x"}}, "function of"),
        ({"hidden": ["acount"]}, "no operation's parameter"),
        ({"headers": {"Idempotency-Key": "same"}}, "cannot set"),
        ({"base_url": "api.test"}, "is a URL"),
        ({"base_url": "http://user:word@127.0.0.1"}, "belong in auth"),
        ({"base_url": None}, "Pass base_url=.*/live, .*/sandbox"),
    ],
)
def test_a_mistake_in_the_options_is_raised(options, told):
    servers = {"servers": [{"url": f"{URL}/sandbox"}, {"url": f"{URL}/live"}]}
    with pytest.raises((ValueError, TypeError, ConfigurationError), match=told):
        mounted(document({"/{account}": {"post": operation("refund")}}) | servers, **options)


def test_a_mounts_cache_is_for_its_reads_and_the_documents_tags_are_kept():
    login = operation("login", parameter("word", "query", {"format": "password"}))
    paths = {"/a": {"get": operation("get", tags=["Pet Store", None]), "put": operation("put")}, "/b": {"get": login}}
    tools = mounted(document(paths), cache=60, tags=["shop"]).values()
    assert [tool.options.cache for tool in tools] == [60, None, None]
    assert [tool.spec().tags for tool in tools] == [["Pet Store", "shop"], ["shop"], ["shop"]]


def test_a_documents_only_server_is_the_default():
    server = {"url": URL + "/{version}", "variables": {"version": {"default": "v2"}}}
    tool = mounted(document({"/a": {"get": operation("a")}}) | {"servers": [server]}, base_url=None)["a"]
    assert tool.handler.__self__.connection.base_url == f"{URL}/v2"


def test_the_tools_command_shows_effects_and_sizes(tmp_path):
    paths = {"/a": {"get": operation("small"), "post": operation("large", description="word " * 160)}}
    app = (
        f"from toolfleet_workers import Fleet\n(fleet := Fleet('a')).mount_openapi({document(paths)}, base_url={URL!r})"
    )
    (tmp_path / "mounted.py").write_text(app)
    lines = toolfleet("tools", "--app", str(tmp_path / "mounted.py")).stdout.splitlines()
    rows = [line.split()[:3] for line in lines if "~" in line]
    assert (rows, lines[-1]) == (
        [["~28", "small", "read"], ["~227", "large", "write"]],
        "Declaring these 2 takes about 255 tokens.",
    )


def test_a_fleet_without_a_mount_imports_none_of_this():
    code = "import sys, toolfleet_workers.fleet; assert not {'httpx', 'toolfleet_workers.openapi'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
