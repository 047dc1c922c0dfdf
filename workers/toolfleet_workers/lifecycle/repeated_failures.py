"""Telling a model that keeps sending the same failing call to stop."""

from collections.abc import Iterable, Mapping

from toolfleet_contracts import NextStep, State
from toolfleet_contracts.text import digest
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.digests import Keyed
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord

#: The name of the counter for a failure, with the turn and the call that failed.
Failure = tuple[str, TurnRecord, CallRecord]


def new_failures(turns: Iterable[TurnRecord], keyed: Keyed) -> list[Failure]:
    return [
        (
            keyed(
                digest(
                    turn.fleet,
                    turn.tenant,
                    turn.conversation,
                    turn.actor_id,
                    call.tool,
                    _arguments_without_secrets(call),
                )
            ),
            turn,
            call,
        )
        for turn in turns
        for call in turn.new_results
        if call.state in (State.FAILED, State.REJECTED)
        and not (turn.parent or turn.dry_run or call.duplicate_of or call.contradicted)
    ]


def warn(failures: Iterable[Failure], counts: Mapping[str, int], most: int) -> None:
    """Tell the model to stop sending each call that has now failed at least `most` times."""
    for name, turn, call in failures:
        if counts[name] >= most:
            turn.note(call, "repeated", times=counts[name])
            call.message = problems.repeated(
                counts[name], call.message, identical=_arguments_without_secrets(call) == call.digest
            )
            call.next_step = NextStep.DO_NOT_RETRY


def _arguments_without_secrets(call: CallRecord) -> str:
    """Return text that identifies the call's arguments without their secrets, since the counter outlives the call."""
    return call.masked or call.digest or call.arguments or "-"
