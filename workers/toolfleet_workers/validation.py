"""Choosing the thread on which a turn is validated.

Validation is nearly always quick, and handing it to a thread would cost more than running it. But it may run the
application's code, such as validators and key functions, and some arguments are costly to judge. So a tenant's calls to
a tool with such code are validated like a hook, on a thread and under a timeout, until several in a row are quick.
So are all of a tenant's turns after one that was slow.
"""

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

from toolfleet_contracts.messages import Submit
from toolfleet_workers.drafts import Draft
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.hooks.stuck import StillStuck
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.observer import Place
from toolfleet_workers.tools.masking import NO_SECRETS
from toolfleet_workers.tools.registry import Registry
from toolfleet_workers.tools.tool import Tool

QUICK_IN_A_ROW = 16
#: The seconds within which a turn's validation is quick, and those that each of its calls adds.
_QUICK, _QUICK_PER_CALL = 0.01, 0.0002
#: The seconds that each call adds to the timeout.
_TIMEOUT_PER_CALL = 0.02
_MOST_REMEMBERED = 100_000
_ANY_TOOL = ""

T = TypeVar("T")
Validate = Callable[[Submit], Draft]
#: A tenant and a tool.
_Use = tuple[str, str]


class Validation:
    """Any thread may use it."""

    def __init__(self, registry: Registry, hooks: Hooks) -> None:
        self._hooks = hooks
        #: The name of each tool that runs such code, under both of the names that find it.
        self._with_code = {
            name: tool.name
            for tool in registry.tools.values()
            if _runs_code(tool)
            for name in (tool.name, tool.given_name)
        }
        #: How many validations in a row have been quick.
        self._quick: dict[_Use, int] = {}
        #: The tenants whose arguments have lately been costly, whatever their tools.
        self._costly: set[str] = set()

    def at_once(self, request: Submit, validate: Validate) -> Draft | None:
        """Validates the turn on this thread, or returns None if that might hold the thread up."""
        if not (self._with_code or self._costly) or not (uses := self._uses(request)):
            began_at = time.thread_time()
            draft = validate(request)
            if time.thread_time() - began_at > _QUICK + _QUICK_PER_CALL * len(request.calls):
                self._costly.add(request.actor.tenant)
            return draft
        return self._timed(uses, len(request.calls), partial(validate, request)) if self._are_quick(uses) else None

    async def in_thread(self, request: Submit, validate: Validate) -> Draft:
        """Validates the turn under a timeout. If that fails, the calls that needed the code are refused."""
        tenant, room = request.actor.tenant, self._hooks.room()
        uses = self._uses(request) or {(tenant, _ANY_TOOL)}
        suspect = min(uses, key=lambda use: self._quick.get(use, 0))
        place, extra = Place("arguments", suspect[1] or None, None, tenant), _TIMEOUT_PER_CALL * len(request.calls)
        entered_at = await room.enter(tenant)
        try:
            work = (uses, len(request.calls), partial(validate, request))
            draft: Draft = await self._hooks.call(place, self._timed, *work, extra_seconds=extra)
        except (TimeoutError, StillStuck) as error:
            self._hooks.unexpected(error, place, NO_SECRETS)
            self._quick.pop(suspect, None)
            calls = [
                call.model_copy(update={"refusal": call.refusal or problems.UNCHECKED})
                if call.name in self._with_code or suspect[1] == _ANY_TOOL
                else call
                for call in request.calls
            ]
            draft = validate(request.model_copy(update={"calls": calls}))
            draft.request = request
        finally:
            room.leave(tenant, entered_at)
        return draft

    async def reload(self, place: Place, load: Callable[[], object]) -> None:
        """Calls `load`, which validates one stored call's arguments again. It may raise `TimeoutError` too."""
        use = (place.tenant or "", place.tool or "")
        if self._are_quick([use]):
            self._timed([use], 1, load)
        else:
            await self._hooks.call(place, self._timed, [use], 1, load)

    def _uses(self, request: Submit) -> set[_Use]:
        tenant = request.actor.tenant
        uses = {(tenant, tool) for call in request.calls if (tool := self._with_code.get(call.name))}
        if tenant in self._costly:
            if self._are_quick([(tenant, _ANY_TOOL)]):
                self._costly.discard(tenant)
                self._quick.pop((tenant, _ANY_TOOL), None)
            elif not uses:
                return {(tenant, _ANY_TOOL)}
        return uses

    def _are_quick(self, uses: Collection[_Use]) -> bool:
        return all(self._quick.get(use, 0) >= QUICK_IN_A_ROW for use in uses)

    def _timed(self, uses: Collection[_Use], calls: int, work: Callable[[], T]) -> T:
        began_at = time.monotonic()
        try:
            return work()
        finally:
            quick = time.monotonic() - began_at < _QUICK + _QUICK_PER_CALL * calls
            if len(self._quick) > _MOST_REMEMBERED:
                self._quick.clear()
                self._costly.clear()
            for use in uses:
                self._quick[use] = self._quick.get(use, 0) + 1 if quick else 0


def _runs_code(tool: Tool[..., Any]) -> bool:
    has_costs = any(limit.cost for limit in tool.options.limits)
    return (
        tool.signature.runs_code
        or has_costs
        or any(template and template.function for template in (tool.key, tool.resource))
    )
