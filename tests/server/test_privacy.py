"""Erasing and exporting over HTTP."""

import json

from tests.server.site import call, submission


def test_a_privacy_token_exports_and_erases_within_its_tenants_and_does_nothing_else(new_site):
    site, sent = new_site, submission(call("echo", note="MARK"))
    officer, whose = site.api(site.issue("officer", "privacy", tenants=["acme"])), {"tenant": "acme", "actor": "u-1"}
    assert site.submitter.post("/v1/turns", json=sent).status_code == 200
    lines = officer.get("/v1/privacy/export", params=whose).text.splitlines()
    assert [json.loads(line)["result"]["output"] for line in lines] == [{"note": "MARK"}]

    for other in (site.submitter, site.approver, site.viewer):
        assert other.post("/v1/privacy/erase", json=whose).status_code == 403
        assert other.get("/v1/privacy/export", params=whose).status_code == 403
    assert officer.post("/v1/privacy/erase", json=whose | {"tenant": "other"}).status_code == 403
    assert officer.get("/v1/calls").status_code == 403
    for unclear in ({}, {"actor": None}, {"actor": ""}, {"actr": "u-1"}, {"actor": "u-1", "whole_tenant": True}):
        assert officer.post("/v1/privacy/erase", json={"tenant": "acme"} | unclear).status_code == 422
    assert officer.get("/v1/privacy/export", params={"tenant": "acme", "actr": "u-1"}).status_code == 422

    assert officer.post("/v1/privacy/erase", json=whose | {"dry_run": True}).json()["turns"] == 1
    assert officer.post("/v1/privacy/erase", json=whose).json()["turns"] == 1
    assert officer.get("/v1/privacy/export", params=whose).text == ""
    again = site.submitter.post("/v1/turns", json=sent)
    assert (again.status_code, again.json()["code"], len(site.bank.echoed)) == (410, "TURN_FORGOTTEN", 1)
