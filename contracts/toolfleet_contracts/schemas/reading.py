"""Reading values that do not fit a schema as they are, but have only one meaning under it.

- A property that is `null` where its schema forbids that is left out. Strict mode sends this for an omitted field.
- A string, where the schema forbids one, is read as JSON if it is exactly one value that the schema allows.
- A number such as `1.0`, where the schema takes only integers, becomes an `int`.
"""

import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from toolfleet_contracts import arguments
from toolfleet_contracts.budget import Budget
from toolfleet_contracts.schemas.faults import MAX_FAULTS, TYPE, Fault
from toolfleet_contracts.schemas.graph import Choice, Node, type_of
from toolfleet_contracts.schemas.walk import Outcome, Walk

#: The end of a JSON number that may be parsed as a whole float.
_MAY_BE_WHOLE = re.compile(r"[.eE](?:0+|(?<!\.)[-+]?\d+|\d{8,}|(?<=\d{8}\.)\d+)\s*(?:[,\]}]|$)")
_EXACT_BELOW, _TOO_LARGE = 2**53, 1e39


def has_whole_floats(value: object, text: str) -> bool:
    """Whether a JSON value, which is also given as text, holds a number such as `1.0`."""
    if not _MAY_BE_WHOLE.search(text):
        return False
    containers = (each for level in arguments.levels([value]) for each in level)
    parts = (part for each in containers for part in (each.values() if isinstance(each, dict) else each))
    return any(type(part) is float and part.is_integer() for part in parts)


class Reading(Walk):
    max_faults = MAX_FAULTS + 1
    drops_nulls = True

    def __init__(self, budget: Budget, max_width: float, makes_integers: bool, has_floats: bool) -> None:
        super().__init__(budget, max_width)
        self.exact = Walk(budget, max_width)
        self._makes_integers, self._has_floats = makes_integers, has_floats

    def _is_quick(self, node: Node) -> bool:
        return not (self._has_floats and node.has_integers) and super()._is_quick(node)

    def _apply(self, node: Node, value: Any) -> Outcome:
        if self._has_floats and type(value) is float and "number" not in node.types:
            written = Decimal(repr(value)).normalize()
            rounded = abs(value) >= _EXACT_BELOW and len(written.as_tuple().digits) > sys.float_info.dig
            if rounded or abs(value) >= _TOO_LARGE:
                return value, [Fault((), "is too large to be read exactly; write it in digits, with no fraction")]
            value = int(written)
        return super()._apply(node, value)

    def _of_wrong_type(self, node: Node, value: Any) -> Outcome:
        if isinstance(value, str):
            try:
                inner = arguments.json_value(value)
            except ValueError:
                return super()._of_wrong_type(node, value)
            if type_of(inner) in node.types:
                if faults := self.exact.visit(node, inner)[1]:
                    return value, faults
                if self._makes_integers and has_whole_floats(inner, value):
                    self._has_floats = True
                    return self.visit(node, inner)
                return inner, ()
        return super()._of_wrong_type(node, value)

    def _of_fitting_branches(
        self, choice: Choice, value: Any, fitting: list[Any], failing: list[Sequence[Fault]]
    ) -> Outcome:
        if unchanged := [read for read in fitting if read is value]:
            return super()._of_fitting_branches(choice, value, unchanged, failing)
        if len(fitting) == 1 and not failing:
            return fitting[0], ()
        for read in fitting:
            if self._are_alike(read, value):
                return read, ()
        # A branch that objects only to the text of some strings shows that the schema takes a string there.
        for faults in failing:
            if all(isinstance(fault.value, str) and fault.rule != TYPE for fault in faults) and any(
                not isinstance(_at(fitting[0], fault.path), str) for fault in faults
            ):
                return value, faults
        if all(self._are_alike(read, fitting[0]) for read in fitting[1:]):
            return fitting[0], ()
        return value, [Fault((), "can be read in more than one way; put only strings in quotes")]

    def _are_alike(self, one: Any, other: Any) -> bool:
        """Whether two readings of a value differ at most in the nulls that they left out."""
        self._budget.check()
        if one is other:
            return True
        if isinstance(one, dict) and isinstance(other, dict):
            return all(self._are_alike(one.get(name), other.get(name)) for name in one.keys() | other.keys())
        if isinstance(one, list) and isinstance(other, list):
            return all(map(self._are_alike, one, other))
        return bool(one == other)


def _at(value: Any, path: Sequence[str | int]) -> Any:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value
