"""Asking a host's user to confirm a call, by elicitation.

In the protocol's older versions the server sends the question while the request waits. In the newer, the question is
the request's result, and the host sends the request again with the answer, perhaps to another replica.
"""

import asyncio
import contextlib
from typing import Any, Literal, NamedTuple

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from toolfleet_contracts import Actor, CallView, Code, FleetError, InvalidRequest, NotAllowed, NotFound, Result, State
from toolfleet_producers import AsyncClient, AsyncHandle

#: "cancel" also stands for an answer that is missing or makes no sense.
Answer = Literal["accept", "decline", "cancel"]

_KEY = "confirm"
_NO_FIELDS: dict[str, Any] = {"type": "object", "properties": {}}
#: How long a duplicate is given to learn that its original has been answered.
_FOLLOWS_WITHIN = 5.0


class Question(NamedTuple):
    #: The host's call, and the one to confirm. They differ if the first repeats the second.
    call: CallView
    original: CallView
    #: The version of the arguments that the user is shown.
    version: int

    @property
    def message(self) -> str:
        """The arguments come first and on one line, so that no text in a preview can pass for them."""
        call = self.original
        lines = [f"Run {call.tool}?", f"Arguments: {call.arguments_json}", *(call.preview or "").splitlines()]
        return "\n".join(map(_visible, lines))

    def as_result(self) -> types.InputRequiredResult:
        params = types.ElicitRequestFormParams(message=self.message, requested_schema=_NO_FIELDS)
        return types.InputRequiredResult(
            input_requests={_KEY: types.ElicitRequest(params=params)}, request_state=f"{self.call.ref} {self.version}"
        )

    async def ask(self, ctx: ServerRequestContext[Any]) -> Answer:
        try:
            return (await ctx.session.elicit_form(self.message, _NO_FIELDS, ctx.request_id)).action
        except (MCPError, ValidationError):
            return "cancel"


def answer_in(params: types.CallToolRequestParams) -> Answer:
    given = (params.input_responses or {}).get(_KEY)
    return given.action if isinstance(given, types.ElicitResult) else "cancel"


class Confirmations:
    """Those of one actor's calls in one conversation."""

    def __init__(self, client: AsyncClient, actor: Actor, conversation: str) -> None:
        self._client = client
        self._actor = actor
        self._conversation = conversation

    async def question_about(self, ctx: ServerRequestContext[Any], result: Result) -> Question | None:
        """Returns None unless the call awaits its actor, and the host can ask them."""
        if result.status is State.PENDING_APPROVAL and _can_ask(ctx):
            with contextlib.suppress(FleetError):  # the result says that the call waits, which is still true
                call = await self._view(result.ref)
                original = await self._original(call)
                if original.waiting and original.waiting.reason == "confirmation":
                    return Question(call, original, original.version)
        return None

    async def asked_in(self, params: types.CallToolRequestParams) -> Question:
        """Returns the question that a request answers. Its state comes from the host, and proves nothing."""
        ref, _, version = (params.request_state or "").partition(" ")
        with contextlib.suppress(NotFound, InvalidRequest, ValueError):
            call = await self._view(ref)
            if (call.conversation, call.tool) == (self._conversation, params.name):
                return Question(call, await self._original(call), int(version))
        raise MCPError(types.INVALID_PARAMS, "The requestState is not that of a call to this tool.")

    async def pass_on(self, question: Question, answer: Answer) -> AsyncHandle:
        """Gives the fleet the answer, and returns the turn of the host's call as it then stands."""
        call, ref = question.call, question.original.ref
        if answer != "cancel":
            with contextlib.suppress(NotAllowed):  # it has ended or changed meanwhile, which its result will say
                if answer == "accept":
                    await self._client.confirm(ref, actor=self._actor, version=question.version)
                else:
                    await self._client.decline(ref, actor=self._actor)
                if call.duplicate_of:
                    await self._let_follow(call.ref)
        return await self._client.attach(actor=self._actor, conversation=call.conversation, turn=call.turn)

    async def _let_follow(self, ref: str) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FOLLOWS_WITHIN):
                while (result := (await self._view(ref)).result) and result.code == Code.CONFIRMATION_PENDING:
                    await asyncio.sleep(0.05)

    async def _original(self, call: CallView) -> CallView:
        return await self._view(call.duplicate_of) if call.duplicate_of else call

    async def _view(self, ref: str) -> CallView:
        return await self._client.call(ref, actor=self._actor)


def _can_ask(ctx: ServerRequestContext[Any]) -> bool:
    """A host that names no mode takes forms."""
    declared = ctx.session.client_capabilities
    if not declared or (modes := declared.elicitation) is None or (modes.form is None and modes.url is not None):
        return False
    return ctx.protocol_version in MODERN_PROTOCOL_VERSIONS or ctx.session.can_send_request


def _visible(line: str) -> str:
    """Spells out the characters that would hide or reorder text."""
    return "".join(each if each.isprintable() else f"<U+{ord(each):04X}>" for each in line)
