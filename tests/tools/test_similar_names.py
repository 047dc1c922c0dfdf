import pytest

from tests.support.turns import BOSS, USER, call, one


@pytest.fixture
def entered(fleet):
    entered = []
    for name in ("weather", "web_fetch", "get_order", "get_orders", "ls", "wire_money"):
        roles = {"finance"} if name == "wire_money" else None
        fleet.add_tool(name=name, description="Do.", schema={}, handler=lambda *_: entered.append(1), roles=roles)
    return entered


@pytest.mark.parametrize(
    ("sent", "nearest"),
    [
        ("functions.weather", ["weather"]),
        ("weather<|channel|>commentary", ["weather"]),
        ("Weather", ["weather"]),
        ("waether", ["weather"]),
        ("fetch", ["web_fetch"]),
        ("getOrder", ["get_order", "get_orders"]),
        ("LS", ["ls"]),
        ("functions.ls", ["ls"]),
        ("send_emails", []),
        ("e", []),
        ("", []),
        ("wire_mony", []),
        ("wire_money", []),
    ],
)
def test_the_nearest_tools_that_the_actor_may_use_are_found(fleet, entered, sent, nearest):
    assert fleet.registry.nearest(sent, USER) == nearest


def test_a_near_miss_is_named_and_never_run(start, entered):
    client = start()
    hinted, hidden = (one(client, call("Wire_Money"), actor=actor) for actor in (BOSS, USER))
    assert (hinted.code, hinted.next_step, entered) == ("TOOL_NOT_AVAILABLE", "fix_arguments", [])
    assert "Did you mean 'wire_money'?" in hinted.message
    assert "wire_money" not in hidden.message
