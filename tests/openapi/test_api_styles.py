"""Documents and answers in the styles of well-known APIs and frameworks."""

import contextlib
import sqlite3

import pytest

from tests.openapi.mock_api import STRING, Reply, alone, document, one, operation, parameter, record, ref
from tests.support.turns import call

FORM = "application/x-www-form-urlencoded"
NUMBER = {"type": "integer"}
OK = Reply(200, {"ok": True})


def post(*parameters, content, path="/a"):
    return document({path: {"post": operation("post", *parameters, requestBody={"content": content})}})


def refused(client, **arguments):
    return one(client, call("post", **arguments)).code == "INVALID_ARGUMENTS"


def test_a_json_field_cannot_be_set_under_a_spelling_that_hooks_do_not_read(fleet, start, api):
    """Servers in Go and .NET match a field's name in any case, and take the last."""
    line = {"anyOf": [record(sku=STRING, parts={"type": "array", "items": ref("Line")}), {"type": "null"}]}
    body = record(amount=NUMBER, line=ref("Line"), metadata={"type": "object"}, id=STRING, ID=STRING)
    described = post(content={"application/json": {"schema": body}}) | {"components": {"schemas": {"Line": line}}}
    fleet.mount_openapi(described, base_url=api.url, approval=lambda args: args["body"].get("amount", 0) > 100)
    client = start()
    for given in ({"amount": 1, "Amount": 900}, {"line": {"parts": [{"\u017fku": "x"}]}}, {"_method": "DELETE"}):
        assert refused(client, body=given), given
    assert "'amount'" in one(client, call("post", body={"AMOUNT": 900})).message
    assert api.requests == []
    assert not refused(client, body={"id": "a", "ID": "b", "other": 1, "metadata": {"Amount": 1, "_method": 2}})


@pytest.mark.parametrize("media_type", [FORM, "multipart/form-data"])
def test_a_forms_keys_cannot_stand_in_for_other_values(fleet, start, api, media_type):
    schema = record(amount=NUMBER, transfer=record(to=STRING), extra={"type": "object"}, **{"a[b]": STRING})
    encoding = {"transfer": {"style": "deepObject"}, "extra": {"explode": True}}
    content = {media_type: {"schema": schema, "encoding": encoding}}
    fleet.mount_openapi(post(parameter("account", "query"), content=content), base_url=api.url)
    client = start()
    for key in ("transfer[to]", "_method", "access_token", "account"):
        assert refused(client, body={"transfer": {"to": "mine"}, key: "x"}), key
    assert refused(client, body={"note": "a", "note[]": "b"})
    assert media_type != FORM or refused(client, body={"amount": 1, "extra": {"amount": 900}})
    assert api.requests == []
    assert not refused(client, body={"transfer": {"to": "mine"}, "a[b]": "c", "new[x]": "y", "extra": {"k": 1}})


def test_an_exploded_querys_keys_cannot_stand_in_for_other_values(fleet, start, api):
    parameters = parameter("of", "query"), parameter("filter", "query", {"type": "object"})
    fleet.mount_openapi(post(*parameters, content={}, path="/?Action=List"), base_url=api.url)
    client = start()
    assert [refused(client, filter={key: "x"}) for key in ("of[]", "Action", "size[gt]")] == [True, True, False]


def test_a_path_value_stays_in_its_segment_with_lenient_routers(fleet, start, api):
    paths = {"/orders/{id}": {"post": operation("post")}, "/orders/purgeAll": {"post": operation("purge")}}
    fleet.mount_openapi(document(paths), base_url=api.url, only=["post"])
    client = start()
    assert refused(client, id="PURGEALL")  # Express and ASP.NET route in any case
    api.replies(Reply(307, headers={"Location": "/orders/A-1"}), OK)  # Starlette decodes %2F, and then drops it
    one(client, call("post", id="A-1/"))
    assert [each.target for each in api.requests] == ["/orders/A-1%2F"]


def test_a_patch_of_kubernetes_is_sent_in_a_type_that_takes_an_object(fleet, start, api):
    kinds = ("apply-patch+yaml", "json-patch+json", "merge-patch+json", "strategic-merge-patch+json")
    content = {f"application/{kind}": {"schema": {"type": "object"}} for kind in kinds}
    fleet.mount_openapi(post(content=content), base_url=api.url)
    one(start(), call("post", body={"spec": {"replicas": 2}}))
    assert api.requests[0].headers["content-type"] == "application/merge-patch+json"


def test_a_body_of_django_rest_framework_is_multipart_only_when_it_has_a_file(fleet, start, api):
    schema = record(name=STRING, photo={"type": ["string", "null"], "format": "binary"})
    content = {kind: {"schema": schema} for kind in ("application/json", FORM, "multipart/form-data")}
    fleet.mount_openapi(post(content=content), base_url=api.url)
    client = start()
    for photo in (None, "data:image/png;name=a.png;base64,YQ=="):
        one(client, call("post", body={"name": "n", "photo": photo}))
    assert api.requests[0].body == b'{"name":"n","photo":null}'
    assert b'name="photo"; filename="a.png"\r\nContent-Type: image/png\r\n\r\na\r\n' in api.requests[1].body


def test_a_session_cookie_is_sent_as_auth_gives_it(fleet, start, api):
    cookies = {"sessionid": ".eJx:1t/A+b==", "session.sid": "s%3Aabc", "session_odd": "a; b=c"}
    parameters = [parameter(name, "cookie") for name in cookies]
    fleet.mount_openapi(post(*parameters, content={}), base_url=api.url, auth=lambda ctx: cookies)
    one(start(), call("post"))
    assert api.requests[0].headers["cookie"] == "sessionid=.eJx:1t/A+b==; session.sid=s%3Aabc; session_odd=a%3B%20b=c"


def test_a_constant_header_hides_no_parameter_elsewhere(fleet, start, api):
    described = post(parameter("version", "query"), parameter("Version", "header"), content={}, path="/{accept}")
    fleet.mount_openapi(described, base_url=api.url, headers={"Version": "2", "Accept": "text/csv"})
    assert one(start(), call("post", accept="a", version="7")).status == "succeeded"
    assert (api.requests[0].target, api.requests[0].headers["version"]) == ("/a?version=7", "2")


def test_a_misspelled_hidden_name_is_refused_also_with_only(fleet, api):
    paths = {f"/{name}": {"get": operation(name, parameter(f"{name}_id", "query"))} for name in ("shop", "user")}
    with pytest.raises(ValueError, match="'shopid'"):
        fleet.mount_openapi(document(paths), base_url=api.url, only=["shop"], hidden=["shopid"])
    mounted = fleet.mount_openapi(
        document(paths), base_url=api.url, prefix="b_", only=["shop"], hidden=["shop_id", "user_id"]
    )
    assert mounted["shop"].signature.names == set()


def test_a_job_is_stored_without_the_credentials_in_its_url(fleet, start, api, tmp_path):
    tokens = {"token": "12:s3cret-old", "Authorization": "Bearer s3cret/old"}
    described = post(content={}, path="/bot{token}/send")
    fleet.mount_openapi(described, base_url=api.url, hidden=["token"], auth=lambda ctx: tokens)
    location = "/bot12:s3cret-old/jobs/1?as=s3cret%2fold"
    stored = []

    def accepted(seen):
        with contextlib.closing(sqlite3.connect(tmp_path / "ledger.db")) as ledger:
            stored.append("".join(ledger.iterdump()))
        if len(stored) == 2:
            tokens.update(token="12:s3cret-new", Authorization="Bearer s3cret/new")
        return Reply(202, headers={"Location": location}) if len(stored) < 3 else OK

    api.replies(accepted)
    assert alone(start(), call("post")).result(until="decided").results[0].output == {"ok": True}
    assert [("/jobs/1" in each, "s3cret" in each) for each in stored[1:]] == [(True, False)] * 2
    assert api.requests[-1].target == "/bot12:s3cret-new/jobs/1?as=s3cret%2Fnew"


def test_a_jobs_state_is_read_from_its_monitor_and_inside_an_envelope(fleet, start, api):
    fleet.mount_openapi(post(content={}), base_url=api.url)
    running = [
        {"action": {"id": 1, "status": "in-progress"}},
        {"data": {"type": "jobs", "attributes": {"status": "queued"}}, "links": {}},
        {"status": "ok", "data": {"state": "PENDING"}},
        {"kind": "Job", "status": {"phase": "Running"}},
    ]
    done = {"status": "succeeded", "result": {"status": "pending"}}
    accepted = Reply(202, headers={"Location": "/thing", "Operation-Location": "/monitor"})
    api.replies(accepted, *(Reply(200, body) for body in (*running, done)))
    client = start(backoff_seconds=0.001)
    assert alone(client, call("post")).result(until="decided").results[0].output == done
    assert [each.target for each in api.requests[1:]] == ["/monitor"] * 5
    api.replies(Reply(202, headers={"Operation-Location": "http://127.0.0.1:1/monitor"}))
    assert "another host" in one(client, call("post")).output["note"]


def test_githubs_exhausted_rate_is_retried(fleet, start, api):
    fleet.mount_openapi(post(content={}), base_url=api.url)
    client = start()
    api.replies(Reply(403, headers={"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1700000000"}), OK)
    assert one(client, call("post")).attempts == 2
    api.replies(Reply(403, headers={"X-RateLimit-Remaining": "7", "X-RateLimit-Reset": "1700000000"}), OK)
    assert one(client, call("post")).code == "HTTP_403"


def test_a_credential_is_masked_as_the_query_spells_it(fleet, start, api):
    described = post(parameter("api_key", "query"), content={})
    fleet.mount_openapi(described, base_url=api.url, auth=lambda ctx: {"api_key": "s3cret a/b"})
    api.replies(lambda seen: Reply(200, {"self": seen.target}))
    assert one(start(), call("post")).output == {"self": "/a?api_key=**********"}
