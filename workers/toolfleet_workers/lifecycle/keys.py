"""What becomes of a call's dedupe key when the call gets a result."""

from collections.abc import Iterable
from typing import NamedTuple

from toolfleet_contracts.states import FINAL
from toolfleet_workers.lifecycle.plain_turns import MOST_CALLS
from toolfleet_workers.lifecycle.records import TurnRecord
from toolfleet_workers.lifecycle.standing import standing_of


class KeyChanges(NamedTuple):
    #: The keys that another call may now take, each with the identity of the turn that had it.
    freed: list[tuple[str, str]]
    #: The keys of calls that succeeded, each with its turn's identity and the time at which it expires.
    expiring: list[tuple[str, str, float]]
    #: The keys whose duplicates should look at their original again.
    changed: set[str]
    #: The keys of calls that had ended without effect, and may have had one after all. Each has its turn's identity.
    retaken: dict[str, str]


def changes(turns: Iterable[TurnRecord], now: float) -> KeyChanges:
    """Works out what a transaction's changes to these turns mean for their keys."""
    found = KeyChanges([], [], set(), {})
    for turn in turns:
        if turn.to_follow:
            found.changed.update(call.key for call in turn.to_follow if call.key and not call.duplicate_of)
        if not turn.new_results:
            continue
        # Until an all_or_nothing turn ends, any of its calls may yet be undone.
        just_ended = turn.ready and turn.merge == "all_or_nothing"
        ended = turn.calls if just_ended else turn.new_results
        owners = [(call.key, call) for call in ended if call.key and not call.duplicate_of]
        for key, call in owners:
            found.changed.add(key)
            alike = turn.calls if len(turn.calls) <= MOST_CALLS else standing_of(turn).with_key(key)
            if not [each for each in alike if each.key == key and each.holds_key]:
                found.freed.append((key, turn.identity))
            elif call.state in FINAL and "key_ttl" in call.policy and not call.unknown_items:
                if call.contradicted:
                    found.retaken[key] = turn.identity
                found.expiring.append((key, turn.identity, (call.settled_at or now) + call.policy["key_ttl"]))
    return found
