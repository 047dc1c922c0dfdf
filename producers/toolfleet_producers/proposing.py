"""The checks that a client makes before it sends a turn. Workers check the arguments again.

A call is refused here if its response was cut off, or if its arguments are not valid JSON or break the
schema that the model was given.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from toolfleet_contracts import Call, Code, InvalidRequest, NextStep, arguments
from toolfleet_contracts.budget import Budget
from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.codes import Problem, Refused
from toolfleet_contracts.formats import Proposal
from toolfleet_contracts.identity import made_call_id
from toolfleet_contracts.input_limits import InputLimits
from toolfleet_contracts.merge import run_order
from toolfleet_contracts.schemas import Schema
from toolfleet_contracts.text import digest, storable

#: For each call that has dependencies, the calls that must succeed first; by position or by id.
Dependencies = Mapping[int | str, Iterable[int | str]] | Mapping[int, Iterable[int]] | Mapping[str, Iterable[str]]


def propose(
    proposal: Proposal,
    conversation: str,
    turn: str,
    after: Dependencies | None,
    schemas: Mapping[str, Schema],
    limits: InputLimits,
) -> list[ProposedCall]:
    """The calls to send. A refused call is sent too, with the reason, so that it is audited and gets a result."""
    limits.check_count(len(proposal.calls))
    calls, budget = [], Budget()
    for position, call in enumerate(proposal.calls):
        if not isinstance(call.name, str) or not isinstance(call.id, str | None):
            raise InvalidRequest(f"The name and the id of call {position} must be strings.")
        text, refusal = _check_arguments(call, schemas.get(call.name), limits, budget)
        if proposal.cut_off:
            refusal = Problem(
                Code.INCOMPLETE_CALL,
                f"The response was cut off ({storable(proposal.cut_off, 80)}), so none of its calls ran. "
                "Send the call again, whole.",
                NextStep.FIX_ARGUMENTS,
            )
        call_id = storable(call.id) if call.id else made_call_id(conversation, turn, position)
        calls.append(ProposedCall(id=call_id, name=storable(call.name, 256), arguments=text, refusal=refusal))
    limits.check_turn(calls)
    if after:
        for key, earlier in after.items():
            if isinstance(earlier, str):
                raise InvalidRequest(f"after[{key!r}] must be a list of calls, not one string.")
            calls[_position(key, calls)].after = tuple(sorted({_position(other, calls) for other in earlier}))
        run_order([call.after for call in calls])
    return calls


def _check_arguments(
    call: Call, schema: Schema | None, limits: InputLimits, budget: Budget
) -> tuple[str, Problem | None]:
    """The text to send as the arguments, and the reason to refuse the call, if there is one."""
    try:
        text = arguments.to_text(call.arguments)
    except RecursionError:
        return "", arguments.too_deep(limits).problem
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"The arguments of {call.name!r} cannot be written as JSON: {error}") from None
    try:
        values = arguments.parse(text, limits)
        if schema:
            budget.next_call(len(text))
            schema.check(values, arguments.without_quotes(text), budget)
            budget.accepted()
    except Refused as refused:
        # Oversized arguments are replaced by their digest, so a worker can still tell whether a turn is a replay.
        return digest(text) if refused.problem.code == Code.ARGUMENTS_TOO_LARGE else text, refused.problem
    return text, None


def _position(key: int | str, calls: list[ProposedCall]) -> int:
    if isinstance(key, int):
        found = [key] if 0 <= key < len(calls) else []
    else:
        found = [position for position, call in enumerate(calls) if call.id == key]
    if len(found) != 1:
        raise InvalidRequest(f"`after` names {key!r}, which matches {len(found)} of the turn's calls, not one.")
    return found[0]


def output_as_json(output: Any) -> str:
    """The output with which an application ends a call."""
    try:
        return to_json(output, inf_nan_mode="null").decode()
    except PydanticSerializationError as error:
        raise InvalidRequest(f"The output cannot be written as JSON: {error}.") from None
