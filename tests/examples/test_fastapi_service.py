import logging
import sys

import pytest
from fastapi.testclient import TestClient

PACKAGE = "examples.fastapi_service"


@pytest.fixture
def http(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATABASE_URL", f"sqlite:///{tmp_path}/billing.db")
    from examples.fastapi_service import database, main

    with TestClient(main.app) as client:
        yield client
    database.engine.dispose()
    for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
        del sys.modules[name]


def login(customer, **headers):
    return {"Authorization": f"Bearer {customer}-token", **headers}


def put(http, headers, turn, tool, **arguments):
    use = {"type": "tool_use", "id": "toolu_1", "name": f"billing_{tool}", "input": arguments}
    response = {"type": "message", "role": "assistant", "stop_reason": "tool_use", "content": [use]}
    return http.put(f"/conversations/c/turns/{turn}", json=response, headers=headers)


def test_an_invoice_is_paid_once_and_a_refusal_changes_nothing(http, caplog):
    caplog.set_level(logging.INFO, "uvicorn.error")
    ada = login("ada", **{"Accept-Language": "nb-NO"})
    for turn in ("1", "1", "2"):
        assert "The credit is now 10,10 EUR." in put(http, ada, turn, "pay_with_credit", number="I-1").text
    assert sum("billing_pay_with_credit for ada took" in line for line in caplog.messages) == 1
    assert "NOT_ENOUGH_CREDIT" in put(http, ada, "3", "pay_with_credit", number="I-2").text
    (message,) = put(http, login("ada"), "4", "list_invoices").json()
    listed = message["content"][0]["content"]
    assert '"I-1","total":"39.90 EUR","paid":true' in listed and '"I-2","total":"25.00 EUR","paid":false' in listed
    assert "I-3" not in listed


def test_customers_get_only_what_is_theirs(http):
    def tools(customer):
        listed = http.get("/tools", headers=login(customer)).json()
        return {tool["name"]: list(tool["input_schema"]["properties"]) for tool in listed}

    assert tools("ada") == {"billing_list_invoices": [], "billing_pay_with_credit": ["number"]}
    assert tools("bob") == {"billing_list_invoices": []}
    assert "FORBIDDEN" in put(http, login("ada"), "1", "pay_with_credit", number="I-3").text
    assert "TOOL_NOT_AVAILABLE" in put(http, login("bob"), "1", "pay_with_credit", number="I-3").text
    assert put(http, login("ada"), "1", "list_invoices").status_code == 409
    assert put(http, login("eve"), "1", "list_invoices").status_code == 401
    assert http.put("/conversations/c/turns/2", json={"what": 1}, headers=login("ada")).status_code == 400
