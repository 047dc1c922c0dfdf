"""What the adapters share: sending a framework's calls as a turn, and what to do while one awaits approval."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Literal, Unpack

from toolfleet_contracts import (
    Actor,
    Call,
    CallView,
    Code,
    FleetError,
    InvalidRequest,
    NextStep,
    NotFound,
    Result,
    State,
    ToolSpec,
    Turn,
    TurnForgotten,
)
from toolfleet_contracts.formats import Proposal
from toolfleet_contracts.merge import Merge
from toolfleet_contracts.states import UNDECIDED
from toolfleet_producers.async_client import AsyncClient, TurnOptions
from toolfleet_producers.client import Client
from toolfleet_producers.handle import AsyncHandle

log = logging.getLogger("toolfleet.adapters")

#: While a call is pending or awaits approval: tell the model so; wait; or stop the run, to resume it later.
OnApproval = Literal["report", "wait", "pause"]


class AdapterClient:
    """A client together with the options that an adapter was given."""

    def __init__(
        self,
        client: Client | AsyncClient,
        on_approval: OnApproval,
        modes: Sequence[OnApproval] = ("report", "wait", "pause"),
        **options: Unpack[TurnOptions],
    ) -> None:
        if on_approval not in modes:
            raise InvalidRequest(f"on_approval is one of {', '.join(modes)}; got {on_approval!r}.")
        if unknown := options.keys() - TurnOptions.__optional_keys__:
            raise TypeError(f"Unexpected keyword argument {min(unknown)!r}.")
        self.client = client.aio if isinstance(client, Client) else client
        self.merge = Merge.parse(options.get("merge", "collect"))
        self.on_approval = on_approval
        self.options = options
        self._specs: dict[frozenset[str], dict[str, ToolSpec]] = {}

    async def specs(self, actor: Actor) -> dict[str, ToolSpec]:
        """The actor's tools by name, as the fleet has them now."""
        specs = {spec.name: spec for spec in await self.client.specs(actor)}
        if len(self._specs) > 1000:
            self._specs.clear()
        self._specs[actor.roles] = specs
        return specs

    def last_specs(self, actor: Actor) -> dict[str, ToolSpec]:
        """What `specs` last gave for these roles, if anything."""
        return self._specs.get(actor.roles, {})

    async def specs_or_last(self, actor: Actor) -> dict[str, ToolSpec]:
        """For a run that may have sent a write. An error would end it, and its caller might start it again."""
        try:
            return await self.specs(actor)
        except FleetError as error:
            log.warning("The fleet %r did not list its tools: %s", self.client.fleet, error)
            return self.last_specs(actor)

    async def has_write(self, actor: Actor, calls: Sequence[Call]) -> bool:
        """Asks the fleet only if a call names a tool that it did not list last time."""
        specs = self.last_specs(actor)
        if any(call.name not in specs for call in calls):
            try:
                specs = await self.specs(actor)
            except FleetError:
                return True
        return any(call.name in specs and specs[call.name].effect != "read" for call in calls)

    async def run(
        self, calls: list[Call], cut_off: str | None, actor: Actor, conversation: str | int, turn: str
    ) -> Turn:
        proposal = Proposal(None, calls, cut_off)
        if self.on_approval != "wait":
            return await self.client.run(proposal, actor=actor, conversation=conversation, turn=turn, **self.options)
        handle = await self.client.submit(proposal, actor=actor, conversation=conversation, turn=turn, **self.options)
        return await self.wait_for(handle)

    async def find(self, actor: Actor, conversation: str | int, turn: str) -> AsyncHandle | None:
        """The turn of that name, if this actor has sent one. Raises `TurnForgotten` if it has been deleted."""
        try:
            return await self.client.attach(actor=actor, conversation=conversation, turn=turn)
        except TurnForgotten:  # its calls must not be taken for new ones, and sent under another name
            raise
        except NotFound:
            return None

    async def calls_of(self, actor: Actor, handle: AsyncHandle) -> list[CallView]:
        return await asyncio.gather(*(self.client.call(ref, actor=actor) for ref in handle.refs))

    async def wait_for(self, handle: AsyncHandle) -> Turn:
        return await handle.result(until="decided" if self.on_approval == "wait" else "ready")

    def outage_results(self, actor: Actor, calls: Sequence[Call], error: Exception) -> list[Result]:
        """Results in place of an error, which a framework might pass to the model as a reason to try again."""
        log.warning("The fleet %r did not answer for %d calls: %s", self.client.fleet, len(calls), error)
        reads = {name for name, spec in self.last_specs(actor).items() if spec.effect == "read"}
        return [without_effect(call) if call.name in reads else unanswered(call.id or "", call.name) for call in calls]

    def calls_to_pause_for(self, results: Sequence[Result]) -> list[Result]:
        """The calls that are pending or await approval, if the run is to pause for them."""
        return [r for r in results if r.status in UNDECIDED] if self.on_approval == "pause" else []


def local_result(call: Call, status: State, code: Code, message: str, next_step: NextStep) -> Result:
    """A result that no worker gave, and so has no ref."""
    return Result(call_id=call.id or "", tool=call.name, status=status, code=code, message=message, next_step=next_step)


def unanswered(call_id: str, tool: str) -> Result:
    """For a call that may have been published while no worker answered, where raising is not an option."""
    message = (
        "The tools did not answer, and this call may still take effect. Do not repeat it. "
        "Tell the user that its outcome is not confirmed yet."
    )
    return local_result(Call(tool, id=call_id), State.UNKNOWN, Code.OUTCOME_UNKNOWN, message, NextStep.DO_NOT_RETRY)


def without_effect(call: Call) -> Result:
    """For a read that no worker answered, or for a write that was never published."""
    message = "The tools did not answer. This call changed nothing."
    return local_result(call, State.FAILED, Code.TIMEOUT, message, NextStep.RETRY_LATER)


def unconfirmed(call_id: str, tool: str) -> Result:
    """For a call that cannot be told apart from an earlier one."""
    message = (
        "A call like this one was sent earlier, and it cannot be confirmed that its arguments were the same. "
        "It was not sent again. Do not repeat it. Tell the user that its outcome is not confirmed."
    )
    return local_result(Call(tool, id=call_id), State.UNKNOWN, Code.OUTCOME_UNKNOWN, message, NextStep.DO_NOT_RETRY)


def missing_extra(extra: str) -> ImportError:
    return ImportError(f'This needs the {extra} extra. In a clone of toolfleet, run: pip install ".[{extra}]"')
