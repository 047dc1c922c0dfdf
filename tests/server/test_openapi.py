import logging
import re
import subprocess
import sys

import pytest

from tests.server.site import Site, call
from tests.support.processes import environment

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.fixture
def site(fleet, postgresql_url):
    """A server on PostgreSQL, which refuses some values that SQLite would accept."""
    with Site(fleet, postgresql_url) as site:
        yield site


def configure(site, folder):
    """Give Schemathesis tokens and calls that exist. Without them nearly every request would end at "not found"."""
    pending, unknown = site.ref(call("refund", amount=1)), site.ref(call("wire", to="x"))
    bulk = site.ref(call("mail_all", count=4))
    (folder / "schemathesis.toml").write_text(f"""
        headers = {{ Authorization = "Bearer {site.approver.secret}" }}

        [[operations]]
        include-path-regex = "^/v1/(turns|tools)"
        headers = {{ Authorization = "Bearer {site.issue("anyone", "submit", None)}" }}
        parameters = {{ "path.id" = "{bulk[:32]}" }}

        [[operations]]
        include-path-regex = "(progress|items|history|ref.)$"
        parameters = {{ ref = "{bulk}" }}

        [[operations]]
        include-path-regex = "(approve|deny)$"
        parameters = {{ ref = "{pending}" }}

        [[operations]]
        include-path-regex = "resolve$"
        parameters = {{ ref = "{unknown}" }}
    """)


def test_schemathesis_gets_no_500_and_only_documented_answers(site, tmp_path, caplog):
    """Run the coverage phase, which deterministically tries valid, boundary and invalid values of every field."""
    caplog.set_level(logging.INFO, "toolfleet.server")
    configure(site, tmp_path)
    caplog.clear()
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{site.url}/v1/openapi.json", "--url", site.url]
    command += ["--phases", "coverage", "--mode", "all", "--checks", CHECKS, "--seed", "1"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    answered = set(re.findall(r"(\w+) 20\d \d+ ms", caplog.text))
    assert {"list_tools", "post_turn", "get_turn", "search_calls", "get_call", "list_items", "resolve_call"} <= answered
