"""Switches, limits and cancelling, for a token to operate."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Query
from pydantic import Field, StrictBool, StrictInt

from toolfleet_contracts.text import Label, Slug
from toolfleet_workers.server.access import Access, Granted
from toolfleet_workers.server.api.gate import OPERATING, TokenRoute
from toolfleet_workers.server.api.shapes import Strict, Words
from toolfleet_workers.service.operating import Operations, Switch

router = APIRouter(prefix=OPERATING, route_class=TokenRoute, tags=["operating"])

LimitName = Annotated[Slug, Path()]


class Explained(Strict):
    reason: Words = Field(default="", description="Kept in the audit trail.")


class Scope(Explained):
    tool: Label | None = Field(default=None, description="What is left out means all.")
    tenant: Label | None = None
    actor: Label | None = None


class LimitChange(Explained):
    rate: Label | None = Field(default=None, description="With neither, the limit is again as its code defines it.")
    concurrency: StrictInt | None = Field(default=None, ge=1, le=1_000_000)


class Cancelling(Scope):
    conversation: Label | None = None
    dry_run: StrictBool = Field(default=False, description="Only count them.")


@router.get("/switches")
def list_switches(access: Granted) -> dict[str, Any]:
    """The pauses and disables that are in force."""
    return {"switches": _operations(access).switches()}


@router.post("/switches/{action}")
def use_switch(access: Granted, action: Switch, body: Scope) -> dict[str, Any]:
    """Pause, resume, disable or enable calls. The answer has the switches that are then in force."""
    _operations(access).switch(action, body.tool, body.tenant, body.actor, body.reason)
    return list_switches(access)


@router.get("/limits")
def list_limits(access: Granted) -> dict[str, Any]:
    """Each limit as it holds now, with its use, and what has been spent of each budget."""
    return _operations(access).limits()


@router.post("/limits/{name}")
def change_limit(access: Granted, name: LimitName, body: LimitChange) -> dict[str, Any]:
    """Change a limit's rate or concurrency, until it is changed again."""
    _operations(access).change_limit(name, body.rate, body.concurrency, body.reason)
    return list_limits(access)


@router.post("/limits/{name}/lift")
def lift_limit(access: Granted, name: LimitName, body: Explained | None = None) -> dict[str, Any]:
    """End the pauses that an upstream has asked of a limit, and close its breakers."""
    _operations(access).lift(name, body.reason if body else "")
    return list_limits(access)


@router.post("/cancel")
def cancel_waiting(access: Granted, body: Cancelling) -> dict[str, int]:
    """Cancel the calls that match and have not started."""
    scope = (body.tool, body.tenant, body.actor, body.conversation)
    return {"calls": _operations(access).cancel_waiting(*scope, body.dry_run, body.reason)}


@router.get("/history")
def list_operations(access: Granted, limit: Annotated[int, Query(ge=1, le=1000)] = 100) -> dict[str, Any]:
    """What operators have done, newest first."""
    return {"operations": _operations(access).history(limit)}


def _operations(access: Access) -> Operations:
    return Operations(access.backend.database, access.backend.registry, access.backend.settings, access.caller)
