"""Outcomes that only a person can establish: an unknown call, an undo in doubt, and a contradicted result."""

from toolfleet_contracts import Actor, NotAllowed, State
from toolfleet_contracts.text import storable
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.approval import Forbidden, objection
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.tools.options import Options


def needs_resolving(call: CallRecord) -> bool:
    """Duplicates and bulk calls do not, since they follow other calls."""
    is_in_doubt = call.state is State.UNKNOWN or call.undo == "unknown" or bool(call.contradicted)
    return is_in_doubt and not (call.duplicate_of or call.policy.get("bulk"))


def may_still_take_effect(call: CallRecord) -> bool:
    """Whether an unknown call's handler, or the work that it started, was never seen to stop."""
    return call.state is State.UNKNOWN and needs_resolving(call) and (call.stopped_at is None or call.maybe_running)


def resolve(
    turn: TurnRecord,
    call: CallRecord,
    options: Options | None,
    person: Actor,
    stands: bool,
    output: str | None,
    note: str,
    now: float,
    contradiction: bool = False,
) -> None:
    """A person has looked upstream, and `stands` says whether the effect is there.

    contradiction: they know that the result is contradicted. Without this, a request that is sent again could dismiss
        a contradiction which nobody has seen.
    """
    if why := objection(person, turn, call, options):
        raise Forbidden(why)
    if call.duplicate_of:
        raise NotAllowed(f"This call repeats {call.duplicate_of}; resolve that one, and this follows.")
    if call.policy.get("bulk"):
        raise NotAllowed("A bulk call has no outcome of its own; resolve its unknown items, and it follows.")
    detail = {"by": person.id, "note": storable(note, 2000) or None}
    if call.contradicted and contradiction:
        _settle_contradiction(turn, call, stands, output, now, detail)
    elif call.undo == "unknown":
        turn.undone(call, "failed" if stands else "done", **detail)
    elif call.state is State.UNKNOWN:
        _end(turn, call, stands, output or call.output, now, detail)
    elif call.policy.get("resolved") == [person.id, stands]:
        return  # the request has come twice
    else:
        raise NotAllowed(_why_not(call))
    call.policy["resolved"] = [person.id, stands]
    turn.amend(call)


def _end(
    turn: TurnRecord, call: CallRecord, stands: bool, output: str | None, now: float, detail: dict[str, str | None]
) -> None:
    if stands:
        call.output = output
        turn.end(call, State.SUCCEEDED, None, now, **detail)
    else:
        turn.end(call, State.FAILED, problems.NOT_APPLIED, now, **detail)


def _settle_contradiction(
    turn: TurnRecord, call: CallRecord, stands: bool, output: str | None, now: float, detail: dict[str, str | None]
) -> None:
    if call.step:
        raise NotAllowed("This call is being undone. Resolve it once that has ended.")
    if call.undo:
        turn.undone(call, "failed" if stands else "done", **detail)
    elif stands == (call.state is State.SUCCEEDED):
        turn.note(call, "upheld", **detail)
        turn.new_results.append(call)
    else:
        call.output, call.unmasked, call.images, call.truncated, turn.standing = None, None, None, False, None
        _end(turn, call, stands, None if turn.has_purged(call) else output, now, detail)
    call.contradicted = None


def _why_not(call: CallRecord) -> str:
    if call.contradicted:
        return "This call's result has been contradicted. Check upstream again, and resolve it as a contradiction."
    if resolved := call.policy.get("resolved"):
        found = "its effect stands" if resolved[1] else "it has no effect"
        return f"{resolved[0]} has already resolved this call, and found that {found}."
    return f"Only an unknown call can be resolved; this one is {call.state}."
