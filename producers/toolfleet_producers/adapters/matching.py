"""Whether a call that a framework hands over is one that the ledger already has."""

import json
from typing import Any, NamedTuple, Self

from toolfleet_contracts import Call, CallView, arguments
from toolfleet_contracts.codes import Refused
from toolfleet_contracts.input_limits import InputLimits
from toolfleet_contracts.text import digest, storable

#: What the ledger shows in place of a secret.
_MASK = "**********"


class StoredCall(NamedTuple):
    id: str
    tool: str
    #: None if they never parsed.
    arguments: Any

    @classmethod
    def of_view(cls, view: CallView) -> Self:
        return cls(view.call_id, view.tool, view.arguments)

    def is_same(self, call: Call) -> bool:
        """The id alone will not do: providers reuse ids, and a reviewer may edit a call."""
        if (call.id and storable(call.id) != self.id) or storable(call.name, 256) != self.tool:
            return False
        given = parsed(call)
        return given is self.arguments if given is None or self.arguments is None else _agrees(given, self.arguments)


def parsed(call: Call) -> dict[str, Any] | None:
    try:
        return arguments.parse(arguments.to_text(call.arguments), InputLimits())
    except (Refused, RecursionError, TypeError, ValueError):
        return None


def _agrees(given: Any, stored: Any) -> bool:
    """The ledger masks secrets, and may drop nulls, add defaults and unquote values. None of that is a difference."""
    if given == stored or given is None:
        return True
    if isinstance(stored, str) and _MASK in stored:
        return True
    if isinstance(given, dict) and isinstance(stored, dict):
        return all(_agrees(value, stored.get(name)) for name, value in given.items())
    if isinstance(given, list) and isinstance(stored, list):
        return len(given) == len(stored) and all(map(_agrees, given, stored))
    if isinstance(given, str) and not isinstance(stored, str):
        try:
            return _agrees(json.loads(given), stored)
        except ValueError:
            return False
    return False


def legacy_turn_name(scope: str | int, call: Call) -> str:
    """The name under which the first release sent each call as a turn of its own.

    Checkpoints and saved states from then must find those turns. Nothing new gets such a name, because a short
    secret among the arguments could be guessed from it.
    """

    def ordered(node: Any) -> Any:
        if isinstance(node, dict):
            return {name: ordered(node[name]) for name in sorted(node, key=str)}
        return [ordered(item) for item in node] if isinstance(node, list) else node

    return digest(str(scope), repr(call.id), repr(call.name), repr(arguments.to_text(ordered(call.arguments))))
