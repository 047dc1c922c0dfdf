"""The rules by which a new turn's calls are let in: the merge rule, then duplicates, then approval."""

from collections.abc import Mapping, Sequence

from toolfleet_contracts import Effect, State
from toolfleet_contracts.codes import Problem
from toolfleet_contracts.merge import Merge
from toolfleet_workers.lifecycle import approval, duplicates, problems
from toolfleet_workers.lifecycle.barriers import in_order
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord

Owners = Mapping[str, tuple[TurnRecord, CallRecord]]


def merge_refusal(rule: str, effect: Effect, can_undo: bool) -> Problem | None:
    """Returns why a turn with this merge rule cannot hold a call to such a tool, or None if it can."""
    if effect is Effect.READ:
        return None
    merge = Merge.parse(rule)
    if merge.needed:
        return problems.against_merge(rule, "which takes only reads")
    if merge.atomic and not can_undo:
        return problems.against_merge(rule, "and this tool cannot be undone")
    return None


def first_with_each_key(new: Sequence[TurnRecord]) -> dict[str, tuple[TurnRecord, CallRecord]]:
    """Returns, for each key, the call that gets it if no stored call has it. A dry run takes no key."""
    firsts: dict[str, tuple[TurnRecord, CallRecord]] = {}
    for turn in new:
        if not turn.dry_run:
            for call in in_order(turn.calls):
                if call.key:
                    firsts.setdefault(call.key, (turn, call))
    return firsts


def admit(new: Sequence[TurnRecord], owners: Owners, now: float) -> None:
    """Marks the duplicates in new turns, and puts up for approval the calls that need it.

    owners: the call that has each key, whether it is stored or new.
    """
    for turn in new:
        if turn.dry_run or [call for call in turn.calls if call.key and owners[call.key][1] is not call]:
            duplicates.recognise(turn, owners, now)
    repeats = []
    for turn in new:
        for call in turn.calls:
            if call.duplicate_of:
                repeats.append((turn, call))
            # A bulk call asks later, once its list of items is known.
            asks = "approval_ttl" in call.policy and not (turn.dry_run or call.policy.get("bulk"))
            if asks and call.state is State.REQUESTED and not call.duplicate_of:
                approval.request(turn, call, now)
    # An all_or_nothing turn must know of an approval that it waits for before anything in it starts.
    for turn, call in repeats:
        if not (turn.repeats_own(call) or turn.parent):
            duplicates.share_wait(turn, call, owners[call.key or ""][1])
