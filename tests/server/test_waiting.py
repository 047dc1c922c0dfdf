"""Requests that wait share their queries, and end when their clients go."""

import contextlib
import json
import socket
from urllib.parse import urlsplit

from tests.server.site import call, submission
from tests.support.servers import wait_until
from toolfleet_workers.ledger import audit


def send(site, request, body=""):
    connection = socket.create_connection(("127.0.0.1", urlsplit(site.url).port))
    headers = f"Host: test\r\nAuthorization: Bearer {site.submitter.secret}\r\nContent-Type: application/json"
    connection.sendall(f"{request} HTTP/1.1\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


def test_one_query_serves_all_who_wait_and_those_who_go_are_forgotten(site, monkeypatch, caplog):
    asked, revisions = [], audit.revisions
    monkeypatch.setattr(audit, "revisions", lambda tx, ids: asked.append(len(ids)) or revisions(tx, ids))
    caplog.set_level("INFO", "toolfleet.server")
    ids = [site.post(call("slow"), wait=0)["id"] for _ in range(10)]
    with contextlib.ExitStack() as stack:
        staying, *going = [stack.enter_context(send(site, f"GET /v1/turns/{id}?wait=60")) for id in ids]
        going.append(stack.enter_context(send(site, "POST /v1/turns?wait=60", json.dumps(submission(call("slow"))))))
        wait_until(lambda: 10 in asked)
        for connection in going:
            connection.close()
        wait_until(lambda: (caplog.text.count("get_turn 400"), caplog.text.count("post_turn 400")) == (9, 1))
        asked.clear()
        assert wait_until(lambda: asked)[0] == 1
        site.bank.open.set()
        assert staying.recv(100).startswith(b"HTTP/1.1 200")
