"""What real servers list and return."""

import base64
import json
import sys

import mcp
import pytest
from mcp import types

from tests.support.turns import call, one
from toolfleet_contracts import Image
from toolfleet_workers.mcp.results import error_text, output_of

#: A server without the SDK, which would refuse to send such a list.
SERVER = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    info = {"name": "s", "version": "1"}
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info},
        "tools/list": {"tools": json.loads(sys.argv[1])},
        "tools/call": {"content": [], "structuredContent": request.get("params", {}).get("arguments")},
    }.get(request["method"])
    answer = {"result": result} if result else {"error": {"code": -32601, "message": "No such method."}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""
WHEN = {"properties": {"at": {"type": "string", "format": "date-time"}, "n": {"type": "integer"}}}
USABLE = [
    {"name": "a.b", "description": "Fine.", "inputSchema": {"type": "object"}},
    {"name": "untyped", "description": "Odd.", "inputSchema": {"anyOf": [WHEN]}, "outputSchema": [], "annotations": 1},
    {"name": "undescribed", "description": 7, "inputSchema": {}},
]
UNUSABLE = [
    {"name": "a_b", "inputSchema": {}},
    {"name": "no_schema"},
    {"name": "list", "inputSchema": {"type": "array"}},
    {"name": "bad_type", "inputSchema": {"properties": {"a": {"type": "str"}}}},
    {"name": "bad_required", "inputSchema": {"required": True, "properties": []}},
    {"name": "dangling", "inputSchema": {"$ref": "#/$defs/absent"}},
]


@pytest.mark.parametrize("own_client", [False, True])
def test_an_odd_tool_costs_at_most_itself(fleet, caplog, own_client):
    command = [sys.executable, "-S", "-c", SERVER, json.dumps([*USABLE, *UNUSABLE, None])]
    parameters = mcp.StdioServerParameters(command=command[0], args=command[1:])
    assert list(fleet.mount((lambda: mcp.Client(parameters)) if own_client else command)) == [t["name"] for t in USABLE]
    assert all(f"{tool['name']!r} is not mounted" in caplog.text for tool in UNUSABLE)
    assert "'undescribed' has no description" in caplog.text
    with fleet.testing() as client:
        sent = one(client, call("untyped", at="2026-06-27T09:35:00", n="1.0"))
        assert sent.output_json == '{"at":"2026-06-27T09:35:00","n":1}'
        assert one(client, call("untyped", at="soon")).code == "INVALID_ARGUMENTS"


PICTURE = Image.from_bytes(b"png" * 20)
IMAGE = types.ImageContent(data=PICTURE.base64, mime_type="image/png")
CSV = {"uri": "file:///a", "mimeType": "text/csv", "text": "a,b"}


def blob(data, kind):
    resource = types.BlobResourceContents(uri="file:///a", mime_type=kind, blob=base64.b64encode(data).decode())
    return types.EmbeddedResource(resource=resource)


def result(structured, *blocks):
    content = [types.TextContent(text=block) if isinstance(block, str) else block for block in blocks]
    return types.CallToolResult(content=content, structured_content=structured)


@pytest.mark.parametrize(
    ("given", "output"),
    [
        (result({"name": "a.txt"}, "The body."), [{"name": "a.txt"}, "The body."]),
        (result({"n": 1}, '{\n  "n": 1\n}', "A warning."), [{"n": 1}, "A warning."]),
        (result({"body": "The body.", "n": 1}, "The body."), {"body": "The body.", "n": 1}),
        (result({"result": 3}, "3"), {"result": 3}),
        (result({"result": [{"n": 1}, 2]}, '{"n": 1}', "2"), {"result": [{"n": 1}, 2]}),
        (result({}, "Done."), "Done."),
        (result(None, "a", "a"), ["a", "a"]),
        (result(None), None),
        (result({"result": [1, {"a": 2}]}, "1", "Note.", '{"a": 2}'), [{"result": [1, {"a": 2}]}, "Note."]),
        (result(None, blob(b"a,b", "text/csv")), {"type": "resource", "resource": CSV}),
        (result(None, blob(b"\x89PNG", "image/png")), Image.from_bytes(b"\x89PNG")),
        (result(None, blob(b"\xff", "application/zip")), "[binary content was left out: resource]"),
        (
            result({"url": f"data:image/png;base64,{PICTURE.base64}"}, IMAGE),
            [{"url": "data:image/png;base64,[the binary content of this result]"}, PICTURE],
        ),
    ],
)
def test_nothing_of_a_result_is_dropped_or_shown_twice(given, output):
    assert output_of(given) == output


def test_an_error_keeps_its_text_and_its_structured_content():
    assert error_text(result({"retry_in": 5}, "Too busy.")) == 'Too busy.\n{"retry_in": 5}'
    assert error_text(result({"retry_in": 5}, '{"retry_in":5}')) == '{"retry_in": 5}'
