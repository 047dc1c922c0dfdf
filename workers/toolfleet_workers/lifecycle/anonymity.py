"""Taking a person's name and words out of a closed turn of someone else, on which they had decided."""

from collections.abc import Collection

from toolfleet_contracts import Code
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.records import Event, TurnRecord

#: What stands in place of a name.
ERASED = "[erased]"


def from_calls(turn: TurnRecord, people: Collection[str]) -> None:
    for call in turn.calls:
        policy = call.policy
        # The model was shown the reason for a denial, and a duplicate has a copy of that.
        if call.code == Code.APPROVAL_DENIED and call.message and (call.approver in people or call.duplicate_of):
            call.message = problems.denied("").message
        if call.approver in people:
            call.approver = ERASED
        if "approvals" in policy:
            policy["approvals"] = {
                f"{ERASED} {number}" if name in people else name: roles
                for number, (name, roles) in enumerate(policy["approvals"].items(), 1)
            }
        if "resolved" in policy and policy["resolved"][0] in people:
            policy["resolved"][0] = ERASED


def from_events(events: list[Event], people: Collection[str]) -> list[Event]:
    return [
        (
            position,
            what,
            {name: value for name, value in detail.items() if name not in ("reason", "note")} | {"by": ERASED},
        )
        if detail and detail.get("by") in people
        else (position, what, detail)
        for position, what, detail in events
    ]
