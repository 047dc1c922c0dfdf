import asyncio
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from toolfleet_workers import Batch, Context, Fleet, Limit, retry_after


class Address(BaseModel):
    city: str


def plain(order_id: str):
    """Do it."""
    return order_id


def add(fleet, name, **options):
    return fleet.add_tool(name=name, description="Do it.", schema={}, handler=lambda ctx, args: None, **options)


def test_one_definition_gives_the_declaration(fleet):
    @fleet.tool
    def ship(ctx: Context, to: Address, schema: Annotated[int, Field(description="Version.")] = 1):
        """Ship it.

        Not for returns.
        """

    spec = ship.spec()
    assert (spec.name, spec.description) == ("ship", "Ship it.\n\nNot for returns.")
    assert spec.parameters["properties"] == {
        "to": {"$ref": "#/$defs/Address"},
        "schema": {"type": "integer", "default": 1, "description": "Version."},
    }
    assert spec.parameters["required"] == ["to"]
    assert (
        spec.parameters["additionalProperties"] is spec.parameters["$defs"]["Address"]["additionalProperties"] is False
    )


def test_a_tool_stays_callable_and_has_safe_defaults(fleet):
    tool = fleet.tool(plain)
    assert (tool("o-1"), tool.__name__) == ("o-1", "plain")
    assert (tool.options.effect, tool.options.timeout, tool.options.retries) == ("write", 30, 5)


@pytest.mark.parametrize(("name", "alias"), [("a.b", "a_b"), ("3d", "_3d"), ("né", "n_"), ("ok-1", "ok-1")])
def test_a_name_that_providers_refuse_gets_an_alias(fleet, name, alias):
    tool = add(fleet, name)
    assert tool.spec().name == alias
    assert fleet.registry.find(name) is fleet.registry.find(alias) is tool


def test_long_names_stay_apart(fleet):
    first, second = add(fleet, "x" * 70 + "a"), add(fleet, "x" * 70 + "b")
    assert len(first.name) == len(second.name) == 64
    assert first.name != second.name


@pytest.mark.parametrize("second", ["a.b", "a_b", "a/b"])
def test_names_may_not_collide(fleet, second):
    add(fleet, "a.b")
    with pytest.raises(ValueError, match="is taken by 'a.b'"):  # noqa: RUF043
        add(fleet, second)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"description": " "}, "no description"),
        ({"effect": "reed"}, "'read', 'idempotent' or 'write'"),
        ({"roles": "admin"}, "roles"),
        ({"roles": set()}, "roles"),
        ({"key": "{order}"}, "'order', which is not one of its arguments"),
        ({"key": "order_id"}, "names no argument"),
        ({"resource": "{order_id.__class__}"}, "not one of its arguments"),
        ({"effect": "read", "key": "{order_id}"}, "a read has no key"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": None}, "timeout"),
        ({"approval": "no"}, "approval"),
        ({"approval": lambda: True}, r"approval takes \(args\) or \(ctx, args\)"),
        ({"key": asyncio.sleep}, "cannot be async"),
        ({"approvers": {"finance"}}, "needs approval="),
        ({"aproval": True}, "aproval"),
        ({"env": ["PATH"]}, "isolation"),
        ({"batch": Batch(10)}, "BatchItem"),
        ({"queue": "a|b"}, "queue"),
    ],
)
def test_a_mistake_fails_at_registration(fleet, options, complaint):
    with pytest.raises(ValueError, match=f"Cannot register the tool 'plain': .*{complaint}"):
        fleet.tool(**options)(plain)
    assert not fleet.tools


def test_handlers_of_the_wrong_shape_are_refused(fleet):
    def untyped(order_id):
        """Do it."""

    def variadic(**anything: str):
        """Do it."""

    def generator() -> Iterator[int]:
        """Do it."""
        yield 1

    def undescribed(): ...

    def aliased(from_: Annotated[str, Field(alias="from")]):
        """Do it."""

    for handler, complaint in [
        (untyped, "no type annotation"),
        (variadic, "cannot be passed by name"),
        (generator, "generator"),
        (undescribed, "no description"),
        (aliased, "has an alias"),
        (Address, "wrap it in a function"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            fleet.tool(handler)


def test_a_second_hook_does_not_silently_replace_the_first(fleet):
    tool = fleet.tool(plain)
    tool.preview(lambda ctx, args: "one")
    with pytest.raises(ValueError, match="already has a hook"):
        tool.preview(lambda ctx, args: "two")
    with pytest.raises(ValueError, match=r"must take \(ctx, args, output\)"):
        tool.undo(lambda ctx, args: None)


def test_limits_of_one_name_must_agree(fleet):
    add(fleet, "a", limits=[Limit("api", rate="1/s")])
    add(fleet, "b", limits=[Limit("api", rate="1/s")])
    with pytest.raises(ValueError, match="different limit"):
        add(fleet, "c", limits=[Limit("api", rate="2/s")])


@pytest.mark.parametrize(("rate", "interval"), [("20/s", 0.05), ("30/min", 2), ("50/10s", 0.2), ("0.5/h", 7200)])
def test_rates_are_read(rate, interval):
    assert Limit("api", rate=rate).interval == interval


@pytest.mark.parametrize(
    "options", [{}, {"rate": "0/s"}, {"rate": 5}, {"concurrency": 0}, {"rate": "1/s", "per": "user"}]
)
def test_a_limit_that_means_nothing_is_refused(options):
    with pytest.raises(ValueError, match=r"api|rate"):
        Limit("api", **options)


@pytest.mark.parametrize(
    "rate",
    ["9" * 400 + "/s", f"9/{'9' * 400}s", f"9/{'9' * 5000}s", f"0.{'0' * 320}1/s", f"{'9' * 400}/{'9' * 400}s"],
    ids=["count", "period", "longer period", "fraction", "both"],
)
def test_a_rate_whose_numbers_overflow_is_refused(rate):
    with pytest.raises(ValueError, match=r"^A rate looks like.{,140}$"):
        Limit("api", rate=rate)


def test_an_unknown_setting_is_refused():
    with pytest.raises(TypeError, match="lease_secs"):
        Fleet("shop", lease_secs=3)


def test_retry_after_reads_both_forms():
    soon = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    assert retry_after("120") == retry_after({"retry-after": " 120 "}) == 120
    assert 3000 < retry_after(soon) <= 3600
    assert retry_after("Wed, 21 Oct 2015 07:28:00 GMT") == 0
    assert [retry_after(bad, default=7) for bad in (None, {}, "", "soon", "-1", "nan")] == [7] * 6
