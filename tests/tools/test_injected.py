import dataclasses
import subprocess
import sys
from typing import Annotated, Generic, NamedTuple, NewType, Optional, TypeVar

import pytest
from agents import RunContextWrapper
from agents.tool_context import ToolContext
from fastapi import BackgroundTasks, Body, Cookie, Depends, Header, Query, Request, Response, Security, WebSocket
from langchain_core.callbacks import CallbackManagerForToolRun
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolArg, InjectedToolCallId
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.runtime import Runtime
from pydantic import BaseModel, create_model
from pydantic_ai import RunContext
from typing_extensions import TypeAliasType, TypedDict

from toolfleet_workers import Batch, BatchItem, Context

T = TypeVar("T")
ADVICE = r"the model would choose its value.*`ctx: Context`.*`ctx.actor`.*`ctx.deps`"
UserId = Annotated[str, InjectedToolArg]


class CurrentUser(InjectedToolArg):
    pass


class OwnConfig(RunnableConfig):
    user: str


class Box(BaseModel, Generic[T]):
    value: T


class Tree(BaseModel):
    children: list["Tree"] = []


class Quoted(BaseModel):
    user: "Annotated[str, Header()]"


class Inherited(Quoted):
    pass


class Mapped(TypedDict):
    user: UserId


class Row(NamedTuple):
    user: UserId


@dataclasses.dataclass
class Record:
    user: UserId


MARKED = [
    *(Annotated[str, marker] for marker in (InjectedToolArg, InjectedToolArg(), CurrentUser, CurrentUser())),
    *(Annotated[str, marker] for marker in (InjectedToolCallId, InjectedState, InjectedState("u"), InjectedStore())),
    *(Annotated[str, marker] for marker in (Depends(str), Security(str), Header(), Cookie())),
    Optional[UserId],  # noqa: UP045
    Annotated[UserId | None, "Who."],
    list[UserId],
    dict[str, list[UserId]],
    TypeAliasType("Alias", UserId),
    NewType("New", UserId),
    Box[UserId],
    Box[Annotated[str, Cookie()]],
    Mapped,
    Row,
    Record,
    Inherited,
    RunnableConfig,
    RunnableConfig | None,
    OwnConfig,
]
CONTEXTS = [
    *(ToolRuntime, ToolRuntime[None, dict], Runtime, CallbackManagerForToolRun),
    *(Request, WebSocket, Response, BackgroundTasks),
    *(RunContext, RunContext[str], RunContextWrapper[str], ToolContext),
]
DEFAULTS = [Depends(str), Security(str), Header(), Header("x"), Cookie(None), InjectedToolArg, InjectedState("u")]


def taking(annotation, *default):
    def invoices(user):
        """List invoices."""

    invoices.__annotations__, invoices.__defaults__ = {"user": annotation}, default or None
    return invoices


def batch_of(model):
    def invoices(ctx, items: list[BatchItem[model]]):
        """List invoices."""

    return invoices


@pytest.mark.parametrize("annotation", MARKED[:8] + MARKED[10:] + CONTEXTS)  # all but the dependencies
def test_an_injected_parameter_is_refused_with_what_to_write(fleet, annotation):
    with pytest.raises(ValueError, match=f"'user.*{ADVICE}"):
        fleet.tool(taking(annotation))
    assert not fleet.tools


@pytest.mark.parametrize("default", DEFAULTS)
def test_a_marker_as_a_default_is_refused(fleet, default):
    in_a_field = taking(create_model("Filter", owner=(str, default)))
    for handler in [in_a_field] if default in DEFAULTS[:2] else [in_a_field, taking(str, default)]:
        with pytest.raises(ValueError, match=ADVICE):
            fleet.tool(handler)


@pytest.mark.parametrize("annotation", MARKED[:18])
def test_an_injected_field_is_refused_in_an_argument_and_in_a_batch(fleet, annotation):
    model = create_model("Filter", inner=(create_model("Inner", owner=(annotation, ...)) | None, None))
    with pytest.raises(ValueError, match=r"'user\.inner\.owner'"):
        fleet.tool(taking(model))
    with pytest.raises(ValueError, match=r"'items\.inner\.owner'"):
        fleet.tool(batch=Batch(10))(batch_of(model))


@pytest.mark.parametrize(
    "annotation",
    [Annotated[str, Query(max_length=3)], Annotated[str, Body()], Tree, create_model("Request", header=(str, ...))],
)
def test_what_a_caller_may_choose_stays_an_argument(fleet, annotation):
    assert fleet.tool(taking(annotation)).signature.names == {"user"}


def test_the_context_is_supplied_whatever_marks_it(fleet):
    assert fleet.tool(taking(Annotated[Context, InjectedToolArg])).signature.names == set()


def test_no_framework_is_imported():
    program = """
import sys
from toolfleet_workers import Fleet
@Fleet("shop").tool
def pay(amount: int):
    "Pay."
print({"langchain_core", "langgraph", "fastapi", "pydantic_ai", "agents"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
