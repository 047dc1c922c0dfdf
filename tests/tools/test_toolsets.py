"""Tools that are defined apart from their fleet."""

import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal

import pytest
from pydantic import BaseModel

from tests.support.processes import ROOT
from tests.support.turns import USER, call, codes, one, run
from toolfleet_contracts import Actor
from toolfleet_workers import Context, Fleet, Limit, ToolError, Toolset


def test_toolsets_nest_and_give_their_options_as_defaults(fleet):
    outer, inner = Toolset("outer", timeout=5, queue="billing"), Toolset("inner", effect="read", timeout=7)
    outer.include(inner, prefix="in_")
    fleet.include(outer, prefix="out_")

    @inner.tool(retries=1)
    def late(n: int) -> int:
        """Added after its toolset was included."""
        return n

    options = fleet.tools["out_in_late"].options
    assert (options.timeout, options.queue, options.effect, options.retries, late(2)) == (7, "billing", "read", 1, 2)
    with fleet.testing() as client:
        assert one(client, call("out_in_late", n=3)).output == 3
    with pytest.raises(ValueError, match="would include itself"):
        inner.include(outer)
    with pytest.raises(TypeError, match="no tool option 'role'"):
        Toolset("misspelled", role="staff")


@pytest.mark.parametrize(
    ("roles", "sees"), [({"staff"}, ["open"]), ({"payer"}, []), ({"staff", "payer"}, ["open", "pay"])]
)
def test_an_inner_set_loosens_no_role_limit_or_secret(fleet, roles, sees):
    api, own = Limit("api", concurrency=1), Limit("own", concurrency=2)
    outer = Toolset("outer", roles={"staff"}, limits=[api], secret={"pin"})
    outer.tool(name="open", description="Act.", roles=None, limits=[], secret=[])(lambda: None)
    outer.tool(name="pay", description="Act.", roles={"payer"}, limits=[own, api], secret=["card"])(lambda: None)
    fleet.include(outer)
    options = [(tool.options.limits, tool.options.secret) for tool in fleet.tools.values()]
    assert options == [((api,), {"pin"}), ((api, own), {"pin", "card"})]
    with fleet.testing() as client:
        actor = Actor(tenant="acme", id="u", roles=roles)
        assert [spec.name for spec in client.specs(actor)] == sees
        assert [
            result.tool for result in run(client, call("open"), call("pay"), actor=actor).results if result.ok
        ] == sees


def test_hooks_stack_from_the_outside_in_and_stay_with_their_own_fleet(fleet):
    shared, other, asked = Toolset("shared", effect="read"), Fleet("other"), []
    outer = Toolset("outer")

    @shared.tool
    def get(n: int):
        """Get."""

    def refusing(name, number):
        return lambda ctx, args: asked.append(name) or args.n != number

    outer.include(shared)
    fleet.include(outer)
    other.include(shared)
    get.authorize(refusing("first", 1))
    get.authorize(refusing("second", 2))
    outer.authorize(refusing("outer", 3))
    shared.check(refusing("set's check", 4))
    get.check(refusing("own check", 5))
    with fleet.testing() as client:
        assert one(client, call("get", n=0)).ok
        assert asked == ["outer", "first", "second", "set's check", "own check"]
        assert codes(run(client, *(call("get", n=n) for n in range(1, 6)))) == ["FORBIDDEN"] * 3 + ["CHECK_FAILED"] * 2
    with other.testing() as client:
        assert one(client, call("get", n=3)).ok


def test_a_clash_of_names_says_where_both_are(fleet):
    billing = Toolset("billing")
    first = billing.tool(name="get", description="Get.")(lambda: None)
    second = fleet.tool(name="x_get", description="Get.")(lambda: None)
    with pytest.raises(ValueError, match="taken by") as raised:
        fleet.include(billing, prefix="x_")
    assert first.origin != second.origin
    assert all(tool.origin.startswith(__file__) and tool.origin in str(raised.value) for tool in (first, second))


def test_a_bulk_tool_follows_its_child_into_a_fleet(fleet):
    crm, tagged = Toolset("crm", roles={"verified"}, timeout=1), []

    @crm.tool(resource="{n}")
    def tag(n: int):
        """Tag."""
        tagged.append(n)

    @crm.bulk(tag)
    def tag_all():
        """Tag all."""
        yield [{"n": 1}, {"n": 2}]

    fleet.include(crm, prefix="crm_")
    with fleet.testing() as client:
        result = one(client, call("crm_tag_all"))
        assert {item.call.tool for item in client.items(result.ref, actor=USER)} == {"crm_tag"}
    assert (sorted(tagged), fleet.tools["crm_tag_all"].options.timeout) == ([1, 2], 300)


@dataclass
class Amount:
    amount: Decimal


class Order(BaseModel):
    order_id: str


def test_a_hook_gets_its_arguments_as_the_type_that_it_declares(fleet):
    @fleet.tool
    def refund(ctx: Context[dict], order_id: str, amount: Decimal):
        """Refund."""
        return ctx.deps["owner"]

    @refund.authorize
    def owns(ctx: Context[dict], args: Order):
        return args == Order(order_id="A-1")

    @refund.check
    async def small(ctx, args: Amount):
        if args != Amount(Decimal("1.5")):
            raise ToolError("LARGE", "Large.")

    with fleet.testing(deps={"owner": "ann"}) as client:
        turn = run(client, *(call("refund", order_id=o, amount=a) for o, a in [("A-1", 1.5), ("A-2", 1), ("A-1", 2)]))
    assert [result.output or result.code for result in turn.results] == ["ann", "FORBIDDEN", "LARGE"]
    with pytest.raises(ValueError, match="expects 'order_id'"):
        fleet.tool(name="other", description="Act.")(lambda: None).authorize(owns)


TYPED = """
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, assert_type

from toolfleet_workers import Context, Depends, Fleet, Proceed, Toolset, WrappedCall

@dataclass
class Deps:
    rate: float

@dataclass
class Args:
    number: str

def get_name() -> Iterator[str]:
    yield "name"

billing, fleet = Toolset("billing", roles={"staff"}), Fleet("shop")

@billing.tool(effect="read")
def invoice(
    ctx: Context[Deps], number: str, name: Annotated[str, Depends(get_name)], other: str = Depends(get_name)
) -> float:
    return assert_type(ctx.deps.rate, float)

@invoice.authorize
async def allowed(ctx: Context, args: Args) -> bool:
    return args.number == ctx.actor.id

@fleet.middleware
async def timed(call: WrappedCall, proceed: Proceed) -> object:
    return await proceed()

def use(ctx: Context[Deps]) -> None:
    assert_type(invoice(ctx, "1", "name"), float)
    invoice(ctx, 1, "name")  # type: ignore[arg-type]
    ctx.deps.missing  # type: ignore[attr-defined]

fleet.include(billing, prefix="billing_")
"""


def test_an_applications_code_passes_strict_mypy(tmp_path):
    (tmp_path / "shop.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "shop.py"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_a_late_bulk_tool_of_a_toolset_that_is_included_twice_has_the_child_beside_it(fleet):
    shared = Toolset("shared")
    for region in ("eu", "us"):
        outer = Toolset(region, queue=region)
        outer.include(shared)
        fleet.include(outer, prefix=f"{region}_")

    @shared.bulk(shared.tool(name="tag", description="Tag.")(lambda: None))
    def tag_all():
        """Tag all."""
        yield [{}]

    assert [fleet.registry.tools[f"{each}_tag_all"].bulk.child.name for each in ("eu", "us")] == ["eu_tag", "us_tag"]
