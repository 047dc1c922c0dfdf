"""Completions and events over HTTP."""

import json

import pytest

from tests.server.site import Site, call
from toolfleet_workers import Context, Deferred


@pytest.fixture
def site(fleet, database_url):
    @fleet.tool
    def ship(ctx: Context, order: str):
        """Ship."""
        site.tokens[order] = ctx.completion_token
        ctx.progress(1, 2, "Booking\n\nevent: end")
        raise Deferred(job=f"job-{order}")

    with Site(fleet, database_url) as site:
        site.tokens = {}
        yield site


def events_of(response):
    fields = {}
    for line in response.iter_lines():
        if line:
            fields.update([line.split(": ", 1)])
        elif "event" in fields:
            yield fields["id"], fields["event"], json.loads(fields["data"])
            fields = {}


def test_a_completion_needs_only_its_token(site, caplog):
    caplog.set_level("INFO", "toolfleet.server")
    turn, webhook = site.post(call("ship", order="a")), site.http()
    path, (ref,) = f"/v1/completions/{site.tokens['a']}", turn["refs"]
    assert site.viewer.get(f"/v1/calls/{ref}").json()["job"] == "job-a"
    assert webhook.post(f"{path}0", content=b"not even JSON").status_code == 404
    for unclear in ({}, {"status": "failed"}, {"output": 1, "error": {"code": "NO", "message": "No."}}):
        assert webhook.post(path, json=unclear).status_code == 422
    assert site.state(ref) == "pending"

    for _ in range(2):
        answer = webhook.post(path, json={"output": {"tracking": "T1"}}).json()
        assert answer == {"ref": ref, "state": "succeeded", "contradicted": False}
    done = site.submitter.get(f"/v1/turns/{turn['id']}?until=decided&wait=30").json()
    assert done["results"][0]["output"] == {"tracking": "T1"}
    assert webhook.post(path, json={"error": {"code": "NO", "message": "No."}}).json()["contradicted"]
    assert (
        "but another report says that it did not take effect"
        in site.console(site.viewer.secret).get(f"/calls/{ref}").text
    )
    assert site.tokens["a"] not in "".join(r.getMessage() for r in caplog.records if r.name.startswith("toolfleet"))


def test_a_stream_of_events_goes_on_from_its_last_id(site):
    path, seen = f"/v1/turns/{site.post(call('ship', order='a'))['id']}/events", []
    with site.submitter.stream("GET", path) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        for event in events_of(response):
            seen.append(event)
            if event[1] == "result":
                break
    with site.submitter.stream("GET", path, headers={"Last-Event-ID": seen[-1][0]}) as response:
        site.client.complete(site.tokens["a"], "T1")
        seen += events_of(response)
    assert [(kind, data.get("state")) for _, kind, data in seen] == [
        ("state", "requested"),
        ("state", "running"),
        ("progress", "running"),
        ("state", "pending"),
        ("result", "pending"),
        ("state", "succeeded"),
        ("result", "succeeded"),
        ("end", None),
    ]
    assert (seen[2][2]["progress"]["message"], seen[-2][2]["result"]["output"]) == ("Booking\n\nevent: end", "T1")
    assert site.submitter.get(path, headers={"Last-Event-ID": seen[-1][0]}).status_code == 204
    assert site.submitter.get(path, headers={"Last-Event-ID": "x"}).status_code == 422
    assert site.api(site.issue("other", "submit", tenants=["other"])).get(path).status_code == 404
