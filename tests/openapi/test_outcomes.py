"""What each answer of an upstream makes of a call. A mount and the helper, sync and async, must agree."""

import asyncio
import gzip
import itertools
import socket
import time
import tracemalloc
import zlib

import httpx
import pytest

from tests.openapi.mock_api import HANG_UP, SILENCE, Reply, alone, document, one, operation, parameter
from tests.support.turns import call
from toolfleet_workers import Context, Deferred, Limit, upstream

KEY = parameter("Idempotency-Key", "header")
SHOP = document(
    {
        "/read": {"get": operation("read")},
        "/write": {"post": operation("write")},
        "/idempotent": {"post": operation("idempotent", KEY)},
    }
)
OK = Reply(200, {"ok": True})
BOUND = 100_000


def add_by_hand(fleet, effect, url, is_async, **options):
    method = "GET" if effect == "read" else "POST"
    settings = {"base_url": url, "follow_redirects": True, "verify": False, "trust_env": False}

    def request(ctx, http):
        headers = {"Idempotency-Key": ctx.idempotency_key} if effect == "idempotent" else {}
        return upstream.send(ctx, http, method, f"/{effect}", headers=headers, max_response_bytes=BOUND)

    def handler(ctx: Context):
        with httpx.Client(**settings) as http:
            return request(ctx, http)

    async def async_handler(ctx: Context):
        async with httpx.AsyncClient(**settings) as http:
            return await request(ctx, http)

    def hook(ctx, args, job):
        with httpx.Client(**settings) as http:
            return upstream.poll(ctx, http, job)

    async def async_hook(ctx, args, job):
        async with httpx.AsyncClient(**settings) as http:
            return await upstream.poll(ctx, http, job)

    tool = fleet.tool(name=effect, description="A request.", effect=effect, **options)
    tool(async_handler if is_async else handler).poll(async_hook if is_async else hook)


@pytest.fixture(params=["mount", "sync", "async"])
def serve(request, fleet, start, api):
    """Call it for a client of a fleet with the tools `read`, `write` and `idempotent`."""

    def serve(url=api.url, **options):
        options = {"retries": 2} | options
        if request.param == "mount":
            fleet.mount_openapi(SHOP, base_url=url, max_response_bytes=BOUND, **options)
        else:
            for effect in ("read", "write", "idempotent"):
                add_by_hand(fleet, effect, url, request.param == "async", **options)
        return start(backoff_seconds=0.001, max_repeated_failures=1000)

    return serve


#: For how a body is decoded, which is the same code in all three.
mount_only = pytest.mark.parametrize("serve", ["mount"], indirect=True)


def decided(client, tool):
    return alone(client, call(tool)).result(until="decided").results[0]


def settled(client, tool):
    """The result once the call is no longer pending. An unknown call is never decided."""
    for event in alone(client, call(tool)).events(timeout=20):
        if event.kind == "result" and event.result.status != "pending":
            return event.result
    raise AssertionError


def to(location, status):
    return Reply(status, headers={"Location": location})


# The script; the tool; then the call's status and code, and how many requests the upstream gets.
TABLE = [
    ([OK], "write", "succeeded", None, 1),
    ([Reply(202, {"queued": 1})], "write", "succeeded", None, 1),
    ([Reply(429), Reply(429), OK], "write", "succeeded", None, 3),
    ([Reply(429)], "write", "failed", "RETRIES_EXHAUSTED", 3),
    ([Reply(403, headers={"Retry-After": "0"}), Reply(425), OK], "write", "succeeded", None, 3),
    *(([Reply(status)], "write", "failed", f"HTTP_{status}", 1) for status in (400, 401, 402, 403, 404, 409, 422)),
    *(([Reply(status)], "write", "unknown", "OUTCOME_UNKNOWN", 1) for status in (406, 408, 424, 499, 500, 503)),
    ([Reply(406)], "read", "failed", "HTTP_406", 1),
    ([Reply(408), Reply(500), OK], "read", "succeeded", None, 3),
    ([Reply(502)], "read", "failed", "TOOL_FAILED", 3),
    ([HANG_UP], "write", "unknown", "OUTCOME_UNKNOWN", 1),
    ([HANG_UP, OK], "read", "succeeded", None, 2),
    ([HANG_UP, Reply(500), OK], "idempotent", "succeeded", None, 3),
    ([Reply(500)], "idempotent", "unknown", "OUTCOME_UNKNOWN", 3),
    # A refusal of the repeat says nothing about the first attempt.
    ([Reply(500), Reply(422)], "idempotent", "unknown", "OUTCOME_UNKNOWN", 2),
    ([Reply(500), Reply(429)], "idempotent", "unknown", "OUTCOME_UNKNOWN", 3),
    ([HANG_UP, Reply(409), OK], "idempotent", "succeeded", None, 3),
    ([HANG_UP, Reply(409)], "idempotent", "unknown", "OUTCOME_UNKNOWN", 3),
    ([Reply(409, {"error": "already refunded"})], "idempotent", "failed", "HTTP_409", 1),
    ([Reply(409, {"error": "idempotency_key_in_use"}), OK], "idempotent", "succeeded", None, 2),
    ([to("/moved", 302), to("/again", 307), OK], "read", "succeeded", None, 3),
    ([to("/read", 302)], "read", "failed", "HTTP_302", 6),
    ([to("/moved", 308), OK], "write", "succeeded", None, 2),
    ([to("/write/", 307), OK], "write", "succeeded", None, 2),
    ([to("/moved", 301)], "write", "failed", "HTTP_301", 1),
    *(([to("/thanks", status), OK], "write", "unknown", "OUTCOME_UNKNOWN", 1) for status in (302, 303, 307)),
    # The status has come, so a write has succeeded whatever happens to the body.
    ([Reply(200, b"{", {"Content-Length": 50})], "write", "succeeded", None, 1),
    ([Reply(200, b"{", {"Content-Length": 50}), OK], "read", "succeeded", None, 2),
    ([Reply(200, gzip.compress(b"[1, 2, 3]")[:-9], {"Content-Encoding": "gzip"}), OK], "read", "succeeded", None, 2),
    ([Reply(200, b"not gzip", {"Content-Encoding": "gzip"})], "read", "failed", "RESPONSE_UNREADABLE", 1),
    ([Reply(200, itertools.repeat(b"x" * 9999))], "read", "failed", "RESPONSE_TOO_LARGE", 1),
    ([Reply(200, itertools.repeat(b"x" * 9999))], "write", "succeeded", None, 1),
    ([Reply(400, itertools.repeat(b"x" * 9999))], "write", "failed", "HTTP_400", 1),
]


def test_each_answer_has_its_outcome(serve, api):
    client = serve(retry_on=ConnectionError)  # which must not make a write repeatable
    for script, tool, *expected in TABLE:
        api.replies(*script)
        result = one(client, call(tool))
        assert [result.status, result.code, len(api.requests)] == expected, (script, tool)
        if tool == "idempotent":
            assert {each.headers["Idempotency-Key"] for each in api.requests} == {result.ref}


@mount_only
def test_a_result_has_the_upstreams_id_reason_and_content(serve, api):
    client = serve()
    api.replies(Reply(201, {"id": 7}, {"Paypal-Debug-Id": "debug-1"}))
    result = one(client, call("write"))
    assert (result.output, result.request_id) == ({"id": 7}, "debug-1")
    api.replies(Reply(422, {"detail": "amount is above 39.90"}))
    result = one(client, call("write"))
    assert (result.next_step, "amount is above 39.90" in result.message) == ("fix_arguments", True)
    api.replies(Reply(403, b"<style>p {}</style><h1>No\n entry</h1>", {"Content-Type": "text/html"}))
    assert one(client, call("read")).message == "The upstream answered 403 Forbidden: No entry"
    for reply, output in [
        (Reply(201, headers={"Location": "/orders/7"}), {"status": 201, "location": "/orders/7"}),
        (Reply(200, "né".encode("latin-1"), {"Content-Type": "text/csv; charset=latin-1"}), "né"),
        (Reply(200, b"{broken", {"Content-Type": "application/json"}), "{broken"),
        (Reply(200, b"\xfb\xff\xfe", {"Content-Type": "application/pdf"}), {"bytes": 3, "base64": "+//+"}),
        (Reply(200, gzip.compress(b"[1,") + gzip.compress(b"2]"), {"Content-Encoding": "gzip"}), [1, 2]),
        (Reply(200, zlib.compress(b"[3]"), {"Content-Encoding": "deflate"}), [3]),
        (Reply(200, b"\x89PNG", {"Content-Type": "image/png"}), "[image 1]"),
    ]:
        api.replies(reply)
        assert one(client, call("read")).output == output


@mount_only
def test_a_compressed_response_is_not_inflated_past_the_bound(serve, api):
    client = serve()
    one(client, call("read"))
    api.replies(Reply(200, gzip.compress(bytes(20_000_000), 4), {"Content-Encoding": "gzip"}))
    tracemalloc.start()
    try:
        assert one(client, call("read")).code == "RESPONSE_TOO_LARGE"
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_a_write_that_never_reached_its_upstream_has_failed(serve):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = serve(f"http://127.0.0.1:{closed.getsockname()[1]}")
        result = one(client, call("write"))
    assert (result.status, result.code, result.attempts) == (
        "failed",
        "RETRIES_EXHAUSTED",
        3,
    )


def test_a_write_without_an_answer_is_unknown_and_one_whose_handshake_hangs_is_not(fleet, start, api):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"https://127.0.0.1:{mute.getsockname()[1]}"
        fleet.mount_openapi(SHOP, base_url=url, prefix="tls_", timeout=2, retries=0)
        fleet.mount_openapi(SHOP, base_url=api.url, timeout=1)
        api.replies(SILENCE)
        client = start()
        handles = [alone(client, call(name)) for name in ("tls_write", "write")]
        assert [handle.result().results[0].status for handle in handles] == ["failed", "unknown"]
    assert len(api.requests) == 1


def test_retry_after_pauses_the_limit_for_other_calls(fleet, start, api):
    fleet.mount_openapi(SHOP, base_url=api.url, limits=[Limit("shop", concurrency=5)], retries=0)
    client, times = start(), []
    replies = iter([Reply(429, headers={"Retry-After": "0.5"}), OK])
    api.replies(lambda _: times.append(time.monotonic()) or next(replies))
    assert [one(client, call(name)).status for name in ("write", "read")] == ["failed", "succeeded"]
    assert times[1] - times[0] >= 0.45


def test_nothing_follows_a_location_to_another_origin(serve, api, elsewhere):
    client = serve()
    for location in (f"{elsewhere.url}/x", elsewhere.url.removeprefix("http:"), api.url.replace("//", "//user@")):
        for status, tool, expected in [(302, "read", "failed"), (307, "write", "unknown"), (308, "write", "failed")]:
            api.replies(to(location, status), OK)
            assert (one(client, call(tool)).status, len(api.requests)) == (expected, 1)
        api.replies(to(location, 202))
        assert "another host" in one(client, call("write")).output["note"]
    api.replies(to("/jobs/1", 202), to(elsewhere.url, 202), to(elsewhere.url, 303))
    assert settled(client, "write").status == "unknown"
    assert [each.target for each in api.requests] == ["/write", "/jobs/1", "/jobs/1"]


def test_accepted_work_is_polled_to_its_end(serve, api):
    client, running = serve(), Reply(200, {"status": "IN_PROGRESS"})
    api.replies(
        Reply(202, headers={"Location": "jobs/1?at=a%2Fb", "Retry-After": "0"}),
        Reply(404),
        Reply(500),
        HANG_UP,
        running,
        to("/jobs/2", 202),
        to("/done", 303),
        OK,
    )
    assert decided(client, "write").output == {"ok": True}
    polls = [*["/jobs/1?at=a%2Fb"] * 5, "/jobs/2", "/done"]
    assert [(each.method, each.target) for each in api.requests] == [("POST", "/write"), *(("GET", p) for p in polls)]


def test_a_poll_that_goes_wrong_never_says_that_a_write_changed_nothing(fleet, start, api):
    fleet.mount_openapi(SHOP, base_url=api.url)
    client = start(backoff_seconds=0.001)
    for reply, tool, expected in [
        (Reply(404, headers={"Retry-After": "0"}), "write", "OUTCOME_UNKNOWN"),
        (Reply(200, {"state": "Failed"}), "idempotent", "OUTCOME_UNKNOWN"),
        (Reply(200, {"done": True, "error": {"code": 9}}), "read", "JOB_FAILED"),
    ]:
        api.replies(to("/jobs/1", 202), reply)
        assert settled(client, tool).code == expected
        assert [each.target for each in api.requests].count(f"/{tool}") == 1


def test_a_refusal_after_another_request_of_the_handler_does_not_repeat_or_deny_that(fleet, start, api):
    http = httpx.Client(base_url=api.url, verify=False, trust_env=False)

    @fleet.tool
    def pay_and_ship(ctx: Context, first_changes: bool):
        """Two requests."""
        upstream.send(ctx, http, "POST", "/first", changes=first_changes)
        return upstream.send(ctx, http, "POST", "/second")

    @fleet.tool
    async def both(ctx: Context):
        """Two requests at once."""

        async def answer(request):
            await asyncio.sleep(0.02 if request.url.path == "/slow" else 0.01)
            return httpx.Response(200 if request.url.path == "/slow" else 400, json={})

        async with httpx.AsyncClient(base_url=api.url, transport=httpx.MockTransport(answer)) as client:
            await asyncio.gather(*(upstream.send(ctx, client, "POST", path) for path in ("/slow", "/refused")))

    client = start()
    with http:
        for refusal in (Reply(429), Reply(400)):
            api.replies(OK, refusal, OK)
            assert (one(client, call("pay_and_ship", first_changes=True)).status, len(api.requests)) == ("unknown", 2)
        api.replies(OK, Reply(429), OK)
        assert one(client, call("pay_and_ship", first_changes=False)).status == "succeeded"
    assert one(client, call("both")).status == "unknown"


def test_the_helper_keeps_a_key_in_the_query_out_of_the_job_and_polls_with_it(api):
    api.replies(lambda seen: to(f"/jobs/1?at=2&{seen.target.partition('?')[2]}", 202), OK)
    with httpx.Client(params={"api_key": "k-123456"}, verify=False, trust_env=False) as http:
        with pytest.raises(Deferred) as deferred:
            upstream.send(Context(actor=None), http, "POST", api.url)
        assert "k-123456" not in str(deferred.value.job)
        assert upstream.poll(Context(actor=None), http, deferred.value.job) == {"ok": True}
    assert api.requests[1].target == "/jobs/1?at=2&api_key=k-123456"


def test_a_write_whose_response_never_ends_has_succeeded(serve, api):
    def drip():
        while True:
            time.sleep(0.01)
            yield b" "

    api.replies(Reply(200, drip()))
    assert "did not arrive whole" in one(serve(timeout=1), call("write")).output["note"]


def test_the_helper_masks_its_clients_credentials(api):
    api.replies(lambda seen: Reply(200, {"echo": [seen.headers["Authorization"], seen.target, "pass-word", "someone"]}))
    with httpx.Client(auth=("someone", "pass-word"), params={"api_key": "k-123456"}, trust_env=False) as http:
        output = upstream.send(Context(actor=None), http, "GET", api.url)
    assert output == {"echo": ["**********", "/?api_key=**********", "**********", "someone"]}
