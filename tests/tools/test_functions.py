"""Ordinary functions can be registered as they are."""

import functools
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import Field

from tests.support.turns import call, codes, run
from toolfleet_workers import Fleet

if TYPE_CHECKING:
    from sqlite3 import Connection

    from toolfleet_workers import Context


def descriptions(tool):
    return {name: field.get("description") for name, field in tool.spec().parameters["properties"].items()}


@pytest.mark.parametrize(
    ("docstring", "description"),
    [
        ("Pay.\n\nArgs:\n    amount (int): In\n        cents.\n\nReturns:\n    An id.", "Pay.\n\nReturns:\n    An id."),
        ("Pay.\n\nArgs:\n    amount: In\n        cents.\n\nNot for refunds.", "Pay.\n\nNot for refunds."),
        (
            "Pay.\n\nParameters\n----------\namount : int\n    In\n    cents.\n\nNotes\n-----\nOnce.",
            "Pay.\n\nNotes\n-----\nOnce.",
        ),
        ("Pay.\n\n:param amount: In\n    cents.\n:type amount: int\n:return: An id.", "Pay.\n\n:return: An id."),
        ("Pay.\n\nArgs:\n    amount: In\n        cents.\n    gone: Kept here.", None),
    ],
)
def test_a_docstring_describes_parameters_and_nothing_is_lost_or_said_twice(fleet, docstring, description):
    def pay(amount: int): ...

    pay.__doc__ = docstring
    tool = fleet.tool(pay)
    assert (descriptions(tool), tool.description) == ({"amount": "In\ncents."}, description or docstring)


@pytest.mark.parametrize(
    ("docstring", "description"),
    [
        ("Move.\n\nParameters\n----------\nx, y : int\n    Pixels.", "Move."),
        ("Move.\n\nArgs:\n    x: Pixels.\n\nKeyword Args:\n    y: Pixels.", "Move."),
        ("Args:\n    x: Pixels.\n    y: Pixels.", "Args:\nx: Pixels.\ny: Pixels."),
    ],
)
def test_shared_entries_and_other_headings_describe_parameters(fleet, docstring, description):
    def move(x: int, *, y: int): ...

    move.__doc__ = docstring
    tool = fleet.tool(move)
    assert (descriptions(tool), tool.description) == ({"x": "Pixels.", "y": "Pixels."}, description)


def test_a_field_beats_an_annotated_string_which_beats_the_docstring(fleet):
    @fleet.tool
    def pay(
        a: Annotated[int, "Annotated.", Field(description="Field.")],
        b: Annotated[int, "Annotated."],
        c: Annotated[int, "Optional."] | None = None,
        d: int = Field(1, description="Default."),
        e: int = Field(1, gt=0),
        f: int = 1,
    ):
        """Pay: now.

        :param b: Docstring.
        :param d: Docstring.
        :param e: Docstring.
        """

    assert list(descriptions(pay).values()) == ["Field.", "Annotated.", "Optional.", "Default.", "Docstring.", None]


async def search(db: "Connection", query: str, ctx: "Context", *, table: str = "public") -> "Connection":
    """Search."""
    return [db, query, table, ctx.actor.id]


@pytest.mark.parametrize("wrap", [lambda bound: bound, lambda bound: functools.update_wrapper(bound, search)])
def test_a_partials_bound_arguments_are_hidden_and_cannot_be_replaced(start, fleet, wrap):
    tool = fleet.tool(wrap(functools.partial(wrap(functools.partial(search, "db")), table="orders")))
    assert (tool.name, tool.description, tool.signature.names) == ("search", "Search.", {"query"})
    turn = run(start(), call("search", query="q"), call("search", query="q", table="users"))
    assert (codes(turn), turn.results[0].output) == ([None, "INVALID_ARGUMENTS"], ["db", "q", "orders", "u-1"])
    with pytest.raises(ValueError, match="plain top-level function"):
        Fleet("other").tool(isolation="process")(tool.handler)


def test_an_annotation_that_the_schema_needs_must_resolve(fleet):
    with pytest.raises(ValueError, match="annotation of 'db' must be resolvable"):
        fleet.tool(search)


def test_a_method_is_registered_bound(fleet):
    class Shop:
        def price(self, sku: str):
            """Price."""

    for unbound in (Shop.price, classmethod(Shop.price)):
        with pytest.raises(ValueError, match=r"it is a method.*fleet.tool\(instance.price\)"):
            fleet.tool(unbound)
    assert fleet.tool(Shop().price).signature.names == {"sku"}


def test_code_that_could_never_be_called_is_refused(fleet):
    with pytest.raises(ValueError, match=r"takes \(ctx, arguments\)"):
        fleet.add_tool(name="a", description="A.", schema={}, handler=lambda arguments: None)
    with pytest.raises(ValueError, match="listener"):
        fleet.on_settled(lambda ctx, call, more: None)
    with pytest.raises(ValueError, match="without arguments"):
        Fleet("other", lifespan=lambda app: None)
