"""From a call's arguments and credentials to the request that the upstream gets."""

import asyncio
import email
import json
import logging
import threading
import uuid

import httpx
import pytest

from tests.openapi.mock_api import SILENCE, STRING, Reply, alone, document, one, operation, parameter, record
from tests.support.turns import COLLEAGUE, USER, call
from toolfleet_workers import ToolError, Toolset
from toolfleet_workers.openapi.transport import proxy_for

LIST, COLOUR = ["a b", "c,d"], {"R": 1, "G": True}
STYLES = [
    ("path", "simple", False, LIST, "/a%20b,c%2Cd"),
    ("path", "simple", False, COLOUR, "/R,1,G,true"),
    ("path", "simple", True, COLOUR, "/R=1,G=true"),
    ("path", "label", False, LIST, "/.a%20b,c%2Cd"),
    ("path", "label", True, COLOUR, "/.R=1.G=true"),
    ("path", "matrix", False, LIST, "/;v=a%20b,c%2Cd"),
    ("path", "matrix", True, LIST, "/;v=a%20b;v=c%2Cd"),
    ("path", "matrix", True, COLOUR, "/;R=1;G=true"),
    ("query", "form", True, "a&b=c#d+", "?v=a%26b%3Dc%23d%2B"),
    ("query", "form", True, 1e-7, "?v=0.0000001"),
    ("query", "form", True, LIST, "?v=a%20b&v=c%2Cd"),
    ("query", "form", False, LIST, "?v=a%20b,c%2Cd"),
    ("query", "form", True, COLOUR, "?R=1&G=true"),
    ("query", "form", False, COLOUR, "?v=R,1,G,true"),
    ("query", "spaceDelimited", False, [1, 2], "?v=1%202"),
    ("query", "pipeDelimited", False, [1, 2], "?v=1%7C2"),
    ("query", "deepObject", True, {"a": [{"b": 1}]}, "?v%5Ba%5D%5B0%5D%5Bb%5D=1"),
]


def test_values_are_written_in_their_style_below_the_base_url(fleet, start, api):
    paths = {
        f"/{n}{'/{v}' * (place == 'path')}": {
            "get": operation(f"t{n}", parameter("v", place, {}, style=style, explode=explode))
        }
        for n, (place, style, explode, _, _) in enumerate(STYLES)
    }
    fleet.mount_openapi(document(paths) | {"servers": [{"url": "/ignored"}]}, base_url=f"{api.url}/api/v2/")
    client = start()
    for n, (*_, value, written) in enumerate(STYLES):
        assert one(client, call(f"t{n}", v=value)).status == "succeeded"
        assert api.requests[-1].target == f"/api/v2/{n}{written}"


def test_parameters_of_one_name_each_reach_their_place(fleet, start, api):
    shared = [parameter("id", "path"), parameter("page", "query", {"type": "boolean"})]
    own = [parameter("id", place) for place in ("cookie", "header", "query")]
    own += [parameter("body", "query"), parameter("page", "query", {"type": "integer"})]
    own += [{"name": "where", "in": "query", "content": {"application/json": {"schema": {"type": "object"}}}}]
    item = {"parameters": shared, "put": operation("put", *own, body={"type": "array"})}
    fleet.mount_openapi(document({"/a/{id}/{undeclared}?fixed=1#part": item}), base_url=api.url)
    arguments = {"id": "p", "id_query": "q", "id_header": "h", "id_cookie": "c; admin=1", "body_query": "b"}
    one(start(), call("put", **arguments, undeclared="u", page=2.0, where={"a": 1}, body=[1, "é"]))
    (seen,) = api.requests
    assert seen.target == "/a/p/u?fixed=1&page=2&id=q&body=b&where=%7B%22a%22%3A1%7D"
    assert (seen.headers["id"], seen.headers["cookie"]) == ("h", "id=c%3B%20admin%3D1")
    assert json.loads(seen.body) == [1, "é"]


def test_the_models_text_stays_in_its_place(fleet, start, api):
    extra = [parameter("X-Note", "header"), parameter("filter", "query", {"type": "object"}), parameter("of", "query")]
    paths = {path: {"post": operation(path)} for path in ("/orders/{id}/refund", "/orders/all", "/orders/{id}:cancel")}
    fleet.mount_openapi(
        document(paths | {"/orders/{id}": {"post": operation("note", *extra)}}), base_url=api.url, only=["note"]
    )
    client = start()
    leaving = ["", ".", "..", "../admin", "a/../..", "..\\x", "%2e%2e", "..;x", "/", "a\r\nb", "x" * 70_000]
    refused = [{"id": value} for value in (*leaving, "A-1/refund", "A-1/refund/", "all", "A-1:cancel")]
    refused += [{"id": "a", "X-Note": value} for value in ("a\r\nAuthorization: x", "a\nb", "a\u2028b")]
    refused += [{"id": "a", "filter": {name: "x"}} for name in ("of", "api_key", "_method")]
    refused += [{"id": "a", "Authorization": "x"}]
    for arguments in refused:
        result = one(client, call("note", **arguments))
        assert (result.code, result.next_step) == ("INVALID_ARGUMENTS", "fix_arguments"), arguments
    assert api.requests == []
    for value, written in [
        ("group/name", "group%2Fname"),
        ("a?b#c", "a%3Fb%23c"),
        ("1..2", "1..2"),
        ("{of}", "%7Bof%7D"),
    ]:
        one(client, call("note", id=value, **{"X-Note": "né"}))
        assert api.requests[-1].target == f"/orders/{written}"


def test_bodies_are_written_in_their_media_type(fleet, start, api):
    file = {"type": "string", "format": "binary"}
    form = operation("form", body=record(), media="application/x-www-form-urlencoded")
    form["requestBody"]["content"]["application/x-www-form-urlencoded"]["encoding"] = {"card": {"style": "deepObject"}}
    operations = [
        form,
        operation("parts", body=record(files={"type": "array", "items": file}), media="multipart/form-data"),
        operation("patch", body={"type": "integer", "nullable": True}, media="application/merge-patch+json"),
        operation("upload", body=file, media="image/*"),
        operation("text", body=STRING, media="text/plain"),
    ]
    fleet.mount_openapi(document({f"/{n}": {"post": each} for n, each in enumerate(operations)}), base_url=api.url)
    client = start()

    def sent(tool, body):
        assert one(client, call(tool, body=body)).status == "succeeded"
        return api.requests[-1].headers["content-type"], api.requests[-1].body

    assert sent("form", {"to": ["+1", "+2"], "tags": {"a": 1}, "card": {"cvc": 1}, "none": None})[1] == (
        b"to=%2B1&to=%2B2&tags=%7B%22a%22%3A1%7D&card%5Bcvc%5D=1"
    )
    assert sent("patch", None) == ("application/merge-patch+json", b"null")
    assert sent("upload", "data:image/png;base64,+//+") == ("image/png", b"\xfb\xff\xfe")
    assert sent("text", "data:;base64,YQ==") == ("text/plain", b"data:;base64,YQ==")
    kind, body = sent("parts", {"files": ["a,b", "data:image/png;name=../x.png;base64,YQ=="], 'm"\r\n': {"n": 1}})
    parts = email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + body).get_payload()
    assert [(part.get_filename(), part.get_content_type(), part.get_payload()) for part in parts] == [
        ("files", "application/octet-stream", "a,b"),
        ("__x.png", "image/png", "a"),
        (None, "application/json", '{"n":1}'),
    ]
    assert one(client, call("upload", body="data:;base64,?")).code == "INVALID_ARGUMENTS"


def test_the_fleet_fills_the_idempotency_header(fleet, start, api):
    paths = {
        "/a": {"post": operation("named", parameter("x-once", "header", {"type": "string", "format": "uuid"}))},
        "/b": {"post": operation("unnamed", parameter("X-Request-Id", "header", {"type": "string", "maxLength": 9}))},
        "/c": {"post": operation("undeclared"), "get": operation("search", parameter("Idempotency-Key", "header"))},
    }
    tools = {"POST /c": {"effect": "idempotent"}}
    mounted = fleet.mount_openapi(document(paths), base_url=api.url, idempotency_header="X-Once", tools=tools)
    assert [tool.options.effect for tool in mounted.values()] == ["idempotent", "write", "idempotent", "read"]
    assert [tool.signature.names for tool in mounted.values()] == [set()] * 4
    client = start()
    *_, last = (one(client, call(name)) for name in ("named", "named", "unnamed", "undeclared"))
    first, second, unnamed, undeclared = (each.headers for each in api.requests)
    assert uuid.UUID(first["X-Once"]) != uuid.UUID(second["X-Once"])
    assert (len(unnamed["X-Request-Id"]), unnamed["X-Once"], undeclared["X-Once"]) == (9, None, last.ref)


SCHEMES = {
    "a": {"type": "apiKey", "in": "query", "name": "k"},
    "b": {"type": "apiKey", "in": "cookie", "name": "sid"},
    "c": {"type": "apiKey", "in": "header", "name": "X-Shop"},
}
UNSEEN = ["Authorization", "x-shop", "X-Project-Token", "PayPal-Auth-Assertion", "Host", "X-HTTP-Method", "Version"]
DECLARED = [parameter(name, "header") for name in (*UNSEEN, "X-Page-Token", "X-Author", "X-Upload-Token")]
DECLARED += [parameter("k", "query"), parameter("access_token", "query"), parameter("sid", "cookie")]
GUARDED = document({"/{account}/pay": {"post": operation("pay", *DECLARED)}}, securitySchemes=SCHEMES)


@pytest.mark.parametrize("is_async", [False, True])
def test_credentials_reach_the_upstream_and_nobody_else(fleet, start, api, caplog, is_async):
    def auth(ctx):
        return {"Authorization": f"Bearer s3cret/{ctx.actor.id}\n", "k": "s3cret k", "sid": "s3cret-c", "account": "7"}

    async def async_auth(ctx):
        return auth(ctx)

    def echo(seen):
        text = json.dumps([seen.target, seen.headers["authorization"][7:], seen.headers["cookie"]]).replace("/", "\\/")
        return text.encode()

    caplog.set_level(logging.INFO)
    settings = {"headers": {"Version": "2024-01-01"}, "hidden": ["account"], "shown": ["X-Upload-Token"]}
    mounted = fleet.mount_openapi(GUARDED, base_url=api.url, auth=async_auth if is_async else auth, **settings)
    assert mounted["pay"].signature.names == {"X-Page-Token", "X-Author", "X-Upload-Token"}
    client = start()
    api.replies(
        lambda seen: Reply(401, echo(seen), {"Set-Cookie": "of=first", "X-Request-Id": "s3cret-c"}),
        lambda seen: Reply(202, headers={"Location": seen.target}),
        lambda seen: Reply(200, echo(seen)),
    )
    results = [one(client, call("pay")), *alone(client, call("pay"), actor=COLLEAGUE).result(until="decided").results]
    assert [result.status for result in results] == ["failed", "succeeded"]
    assert [(each.target, each.headers["authorization"], each.headers["cookie"]) for each in api.requests] == [
        ("/7/pay?k=s3cret%20k", f"Bearer s3cret/{actor}", "sid=s3cret-c") for actor in ("u-1", "u-2", "u-2")
    ]
    assert api.requests[0].headers["Version"] == "2024-01-01"
    views = [client.call(each.ref, actor=actor) for each, actor in zip(results, (USER, COLLEAGUE), strict=True)]
    assert "s3cret" not in f"{results} {views} {caplog.text}"


def test_an_auth_that_fails_sends_nothing_and_tells_nothing(fleet, start, api, caplog):
    def crashes(ctx):
        raise KeyError("s3cret")

    def refuses(ctx):
        raise ToolError("NOT_LINKED", "Link your account.")

    async def hangs(ctx):
        await asyncio.Event().wait()

    auths = [crashes, refuses, hangs, lambda ctx: {"Authorization": "s3cret\r\nX: y"}, lambda ctx: None]
    for n, auth in enumerate(auths):
        fleet.mount_openapi(GUARDED, base_url=api.url, prefix=f"t{n}_", auth=auth, retries=0, timeout=1)
    client = start()
    results = [one(client, call(f"t{n}_pay", account="7")) for n in range(len(auths))]
    codes = ["RETRIES_EXHAUSTED", "NOT_LINKED", "RETRIES_EXHAUSTED", "TOOL_FAILED", "TOOL_FAILED"]
    assert [(result.status, result.code) for result in results] == [("failed", code) for code in codes]
    assert (api.requests, "KeyError" in caplog.text, "s3cret" in f"{results} {caplog.text}") == ([], True, False)


def test_sentrys_defaults_get_no_credential_or_argument(fleet, tmp_path, api):
    import sentry_sdk

    class Kept(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            sent.append(envelope.serialize().decode())

    sent, token, account = [], uuid.uuid4().hex, uuid.uuid4().hex
    fleet.mount_openapi(GUARDED, base_url=api.url, auth=lambda ctx: {"Authorization": token, "k": token})
    api.replies(Reply(500, {"echo": token}))
    settings = {"transport": Kept, "traces_sample_rate": 1, "default_integrations": False}
    sentry_sdk.init(api.url.replace("//", "//key@") + "/1", **settings)
    try:
        with fleet.embedded(tmp_path / "ledger.db", sentry_exception_text=True) as client:
            assert one(client, call("pay", account=account)).status == "unknown"
        sentry_sdk.flush()
    finally:
        sentry_sdk.get_client().close()
        sentry_sdk.get_global_scope().set_client(None)
    assert [word in "".join(sent) for word in ("ServerError", token, account)] == [True, False, False]


def test_a_toolset_mounts_with_its_options_and_hooks(fleet, start, api):
    shop = Toolset("shop", roles={"verified"})
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=[request.url.path]))
    tools = {"pay": {"key": "{account}", "description": "Pay."}}
    mounted = shop.mount_openapi(GUARDED, base_url=api.url, tools=tools, transport=lambda: transport)
    mounted["pay"].authorize(lambda ctx, args: args["account"] == "mine")
    fleet.include(shop, prefix="shop_")
    client = start()
    results = [one(client, call("shop_pay", account=account)) for account in ("mine", "mine", "yours")]
    assert [(each.output, each.duplicate, each.code) for each in results] == [
        (["/mine/pay"], False, None),
        (["/mine/pay"], True, None),
        (None, False, "FORBIDDEN"),
    ]


def test_connections_are_kept_and_a_call_that_hangs_holds_up_no_other(fleet, start, api):
    fleet.mount_openapi(document({"/{n}": {"get": operation("get")}}), base_url=api.url)
    client, arrived = start(grace_seconds=0), threading.Event()
    api.replies(lambda _: arrived.set() or SILENCE, Reply(200, {}, {"Connection": "keep-alive"}))
    hanging = alone(client, call("get", n="hangs"))
    assert arrived.wait(20)
    assert [one(client, call("get", n=str(n))).status for n in range(10)] == ["succeeded"] * 10
    assert len({each.port for each in api.requests[1:]}) < 5
    hanging.cancel()


def test_the_environments_proxy_is_used_except_for_loopback_and_no_proxy(monkeypatch):
    for name, value in {"https_proxy": "proxy.test:3128", "http_proxy": "", "no_proxy": ".own.test"}.items():
        monkeypatch.setenv(name, value)
    hosts = ["api.test", "a.own.test:8443", "localhost", "127.0.0.1:9", "[::1]"]
    assert [proxy_for(httpx.URL(f"https://{host}")) for host in hosts] == ["http://proxy.test:3128", *[None] * 4]
