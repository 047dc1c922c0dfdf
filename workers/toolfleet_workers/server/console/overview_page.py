"""The overview, and the switches that holders of `operate` have on it."""

from typing import Annotated, NamedTuple, cast, get_args
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from toolfleet_contracts import NotFound
from toolfleet_workers.lifecycle.throughput import Series
from toolfleet_workers.server.access import Access, Granted
from toolfleet_workers.server.console import charts, sessions
from toolfleet_workers.server.console.forms import Fields
from toolfleet_workers.server.console.rendering import page
from toolfleet_workers.service import overview
from toolfleet_workers.service.operating import Operations, Switch

router = APIRouter(route_class=sessions.SessionRoute)


class Period(NamedTuple):
    name: str
    step: int
    steps: int
    step_name: str


PERIODS = {
    "15m": Period("15 minutes", 30, 30, "30 seconds"),
    "1h": Period("hour", 120, 30, "2 minutes"),
    "24h": Period("24 hours", 3600, 24, "hour"),
    "7d": Period("7 days", 6 * 3600, 28, "6 hours"),
}
_NOT_YOURS = "This is not one of your tenants."


async def _form(request: Request) -> Fields:
    return Fields(await request.form())


@router.get("/overview")
def overview_page(request: Request, access: Granted) -> Response:
    return _overview(request, access, Fields(request.query_params), Fields({}))


@router.post("/overview/switches")
def switch_form(request: Request, access: Granted, form: Annotated[Fields, Depends(_form)]) -> Response:
    """What is asked for is first shown in words, and done only once that is confirmed."""
    backend = access.backend
    operations = Operations(backend.database, backend.registry, backend.settings, access.caller)
    action = form.choice("action", [*get_args(Switch), "cancel"])
    tool, tenant, actor, reason = form.text("tool"), form.text("tenant"), form.text("actor"), form.text("reason", 2000)
    if not action:
        form.errors.setdefault("action", "Choose what to do.")
    if tenant and not access.caller.covers(tenant):
        form.errors["tenant"] = _NOT_YOURS
    elif not tenant and (actor or access.caller.tenants is not None):
        why = "An actor belongs to a tenant" if actor else "You operate only some tenants"
        form.errors.setdefault("tenant", f"{why}, so name one.")
    if not form.errors:
        done, confirmed = {"done": action}, bool(form.text("confirmed"))
        try:
            if action == "cancel":
                count = operations.cancel_waiting(tool, tenant, actor, None, not confirmed, reason or "")
                if not confirmed:
                    return page(request, "switch", asked=form.given, count=count)
                done["calls"] = str(count)
            elif not confirmed:
                return page(request, "switch", asked=form.given, count=None)
            else:
                operations.switch(cast(Switch, action), tool, tenant, actor, reason or "")
        except NotFound as error:
            if action in ("resume", "enable"):  # by a second click, or by someone else
                return RedirectResponse("/overview?done=nothing", 303)
            form.errors["tool"] = str(error)
        else:
            return RedirectResponse(f"/overview?{urlencode(done)}", 303)
    return _overview(request, access, Fields({}), form)


def _overview(request: Request, access: Access, query: Fields, form: Fields) -> Response:
    period, tenant, tool = query.choice("period", PERIODS) or "1h", query.text("tenant"), query.text("tool")
    if tenant and not access.caller.covers(tenant):
        tenant, query.errors["tenant"] = None, _NOT_YOURS
    shown, backend = PERIODS[period], access.backend
    found = overview.read(backend.database, backend.registry, access.caller, tenant, shown.step, shown.steps)
    if tool and tool not in found.tools:
        tool, query.errors["tool"] = None, "The fleet has no such tool."
    series = found.activity.by_tool.get(tool, Series()) if tool else found.activity.every
    cancelled = request.query_params.get("calls", "")
    return page(
        request,
        "overview",
        422 if query.errors or form.errors else 200,
        found=found,
        chosen={"period": period, "tenant": tenant, "tool": tool},
        periods=PERIODS,
        series=series,
        query=query,
        form=form,
        charts=charts,
        done=request.query_params.get("done"),
        cancelled=int(cancelled) if cancelled.isdecimal() and len(cancelled) < 10 else None,
    )
