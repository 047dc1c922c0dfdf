"""Finds out which of a response's calls a stored turn already holds.

Providers reuse call ids, and a person may edit a call, so an id proves nothing. Nor can the client compare arguments:
the ledger shows them with defaults added and secrets masked. So the stored turn is sent again with the response's
arguments. The worker accepts that only if it is the same turn, and runs nothing either way.
"""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from toolfleet_contracts import Actor, Call, CallView, Result, State, TurnConflict, arguments
from toolfleet_contracts.codes import Refused
from toolfleet_contracts.formats.property_names import PORTABLE_NAME
from toolfleet_contracts.input_limits import InputLimits
from toolfleet_contracts.text import digest, storable
from toolfleet_producers.adapters.link import AdapterClient, unconfirmed
from toolfleet_producers.handle import AsyncHandle

#: What the ledger shows in place of a secret.
_MASK = "**********"


class StoredCall(NamedTuple):
    id: str
    tool: str
    #: None if they never parsed, or have been purged.
    arguments: Any
    #: Whether this process sent the call, so that `arguments` has no added defaults and no masks.
    as_sent: bool = False

    @classmethod
    def of_view(cls, view: CallView) -> Self:
        """An approver's edit is not in the framework's history, so the call is known by its first arguments."""
        return cls(
            view.call_id, view.tool, json.loads(view.earlier_arguments[0]) if view.earlier_arguments else view.arguments
        )

    @classmethod
    def of_call(cls, call: Call) -> Self:
        return cls(storable(call.id or ""), storable(call.name, 256), parsed(call), as_sent=True)

    @property
    def is_masked(self) -> bool:
        return not self.as_sent and _MASK in json.dumps(self.arguments)

    def has_id_of(self, call: Call) -> bool:
        return not call.id or storable(call.id) == self.id

    def may_be(self, call: Call) -> bool:
        """False proves that the calls differ. True proves nothing."""
        if not self.has_id_of(call) or storable(call.name, 256) != self.tool:
            return False
        if self.as_sent:
            return self.equals(call)
        given = parsed(call)
        return self.arguments is None or (given is not None and not _contradicts(given, self.arguments))

    def equals(self, call: Call) -> bool:
        """True proves that the arguments are the same."""
        return (self.as_sent or self.arguments is not None) and not self.is_masked and self.arguments == parsed(call)


@dataclass
class Match:
    """How a stored turn compares with a response. Calls are given by their position in the response."""

    #: The calls that the turn holds, each with its position in the turn.
    same: dict[int, int] = field(default_factory=dict)
    #: The calls that it may or may not hold. They must not be sent, nor be reported as done.
    undecided: dict[int, int] = field(default_factory=dict)
    #: The calls that have the id of one of its calls, and are not known to be that call.
    changed: set[int] = field(default_factory=set)


async def match(
    link: AdapterClient, actor: Actor, turn: AsyncHandle, stored: list[StoredCall], calls: dict[int, Call]
) -> Match:
    pairs: dict[int, int] = {}
    for position, each in enumerate(stored):
        place = next((place for place, call in calls.items() if place not in pairs and each.may_be(call)), None)
        if place is not None:
            pairs[place] = position
    unpaired = [each for position, each in enumerate(stored) if position not in pairs.values()]
    changed = {place for place in calls.keys() - pairs.keys() if any(each.has_id_of(calls[place]) for each in unpaired)}
    doubtful = {place for place, position in pairs.items() if not stored[position].equals(calls[place])}
    resent = [Call(each.tool, each.arguments, each.id) for each in stored]
    for place, position in pairs.items():
        resent[position] = calls[place]
    if not doubtful or await is_same_turn(link, actor, turn, resent):
        return Match(pairs, changed=changed)
    # The worker does not say which call differs. With one doubtful call and none missing, it can only be that one.
    decided = len(doubtful) == 1 and not unpaired
    same = {place: position for place, position in pairs.items() if place not in doubtful}
    return Match(same, {} if decided else {place: pairs[place] for place in doubtful}, changed | doubtful)


async def is_same_turn(link: AdapterClient, actor: Actor, turn: AsyncHandle, calls: list[Call]) -> bool:
    """Asks the worker. It compares the merge rule too, which a deploy may have changed, so each rule is tried."""
    for merge in dict.fromkeys([link.options.get("merge", "collect"), "collect", "fail_fast", "all_or_nothing"]):
        try:
            await link.client.submit(
                calls,
                actor=actor,
                conversation=turn.conversation,
                turn=turn.turn,
                merge=merge,
                after=link.options.get("after"),
            )
        except TurnConflict:
            continue
        return True
    return False


def unless_secret_differs(result: Result, stored: StoredCall) -> Result:
    """For a stored result that may belong to another response. Erased secrets cannot be compared."""
    return unconfirmed(result.call_id, result.tool) if stored.is_masked and result.status is State.SUCCEEDED else result


def parsed(call: Call) -> dict[str, Any] | None:
    try:
        return arguments.parse(arguments.to_text(call.arguments), InputLimits())
    except (Refused, RecursionError, TypeError, ValueError):
        return None


def _contradicts(given: Any, stored: Any) -> bool:
    """Whether they differ by more than the ledger's own changes: masks, defaults, aliases, dropped nulls and quotes."""
    if given == stored or given is None or (isinstance(stored, str) and _MASK in stored):
        return False
    if isinstance(given, dict) and isinstance(stored, dict):
        has_aliases = not all(map(PORTABLE_NAME.fullmatch, stored))
        compared = given.keys() & stored.keys() if has_aliases else given
        return any(_contradicts(given[name], stored.get(name)) for name in compared)
    if isinstance(given, list) and isinstance(stored, list):
        return len(given) != len(stored) or any(map(_contradicts, given, stored))
    if isinstance(given, str) and not isinstance(stored, str):
        try:
            return _contradicts(json.loads(given), stored)
        except ValueError:
            return True
    return True


def legacy_turn_name(scope: str | int, call: Call) -> str:
    """The name under which the first release sent each call as a turn of its own.

    Checkpoints and saved states from then must find those turns. No new turn gets such a name, because a short
    secret among the arguments could be guessed from it.
    """

    def ordered(node: Any) -> Any:
        if isinstance(node, dict):
            return {name: ordered(node[name]) for name in sorted(node, key=str)}
        return [ordered(item) for item in node] if isinstance(node, list) else node

    return digest(str(scope), repr(call.id), repr(call.name), repr(arguments.to_text(ordered(call.arguments))))
