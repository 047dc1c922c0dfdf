"""What the adapters share: sending a framework's calls as a turn, and what to do while one awaits approval."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack

from toolfleet_contracts import Actor, Call, Code, InvalidRequest, NextStep, Result, State, arguments
from toolfleet_contracts.formats import Proposal
from toolfleet_contracts.text import digest
from toolfleet_producers.async_client import AsyncClient, TurnOptions
from toolfleet_producers.client import Client

#: While a call awaits approval: tell the model so; wait for the decision; or stop the run, to resume it later.
OnApproval = Literal["report", "wait", "pause"]


class Link:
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
        self._on_approval = on_approval
        self._options = options

    async def run(
        self, calls: list[Call], cut_off: str | None, actor: Actor, conversation: str | int, turn: str
    ) -> list[Result]:
        proposal = Proposal(None, calls, cut_off)
        if self._on_approval != "wait":
            ran = await self.client.run(proposal, actor=actor, conversation=conversation, turn=turn, **self._options)
            return ran.results
        handle = await self.client.submit(proposal, actor=actor, conversation=conversation, turn=turn, **self._options)
        return (await handle.result(until="decided")).results

    def pausing_for(self, results: Sequence[Result]) -> list[Result]:
        """The calls for whose sake the run has to stop."""
        return [r for r in results if r.status is State.PENDING_APPROVAL] if self._on_approval == "pause" else []


def turn_of_call(scope: str | int, call: Call) -> str:
    """For frameworks that hand over one call at a time. The id alone will not do: providers reuse them."""
    return digest(str(scope), repr(call.id), repr(call.name), repr(_canonical(call.arguments)))


def _canonical(value: Any) -> str:
    """A checkpoint may give a mapping's keys back in another order."""

    def ordered(node: Any) -> Any:
        if isinstance(node, dict):
            return {name: ordered(node[name]) for name in sorted(node, key=str)}
        return [ordered(item) for item in node] if isinstance(node, list) else node

    return arguments.to_text(ordered(value))


def unanswered(call_id: str, tool: str) -> Result:
    """For a call that was published while no worker answered, where raising is not an option."""
    return Result(
        call_id=call_id,
        tool=tool,
        status=State.UNKNOWN,
        code=Code.OUTCOME_UNKNOWN,
        message="The tools did not answer, and this call may still take effect. Do not repeat it. "
        "Tell the user that its outcome is not confirmed yet.",
        next_step=NextStep.DO_NOT_RETRY,
    )


def missing_extra(extra: str) -> ImportError:
    return ImportError(f'This needs the {extra} extra. In a clone of toolfleet, run: pip install ".[{extra}]"')
