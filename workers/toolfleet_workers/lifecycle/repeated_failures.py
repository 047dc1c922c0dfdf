"""Telling a model that keeps sending the same failing call to stop."""

from collections.abc import Iterable, Mapping

from toolfleet_contracts import NextStep, State
from toolfleet_contracts.text import digest
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord

#: The name under which a failure is counted, and the call.
Failure = tuple[str, TurnRecord, CallRecord]


def new_failures(turns: Iterable[TurnRecord]) -> list[Failure]:
    return [
        (digest(turn.fleet, turn.tenant, turn.conversation, turn.actor_id, call.tool, _public(call)), turn, call)
        for turn in turns
        for call in turn.new_results
        if call.state in (State.FAILED, State.REJECTED) and not (turn.parent or turn.dry_run or call.duplicate_of)
    ]


def warn(failures: Iterable[Failure], counts: Mapping[str, int], most: int) -> None:
    for name, turn, call in failures:
        if counts[name] >= most:
            turn.note(call, "repeated", times=counts[name])
            call.message = problems.repeated(counts[name], call.message, identical=_public(call) == call.digest)
            call.next_step = NextStep.DO_NOT_RETRY


def _public(call: CallRecord) -> str:
    """What stands for the arguments. The count outlives the call, so no secret goes into its name."""
    return call.masked or call.digest or call.arguments or "-"
