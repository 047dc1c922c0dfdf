"""Checking arguments against a JSON Schema at a bounded cost, and telling the model what to correct.

The native validator is fast, but cannot be stopped, and its errors can take memory that is exponential in a value's
depth. So it is asked only whether a value is valid, and only when its worst case is within the budget. Everything else
is done by a walk, in `walk.py`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from toolfleet_contracts.arguments import to_text
from toolfleet_contracts.budget import Budget, OutOfTime
from toolfleet_contracts.schemas.dialect import Dialect
from toolfleet_contracts.schemas.faults import field_name, invalid_arguments, refusal, too_costly
from toolfleet_contracts.schemas.graph import Graph
from toolfleet_contracts.schemas.reading import Reading, has_whole_floats

__all__ = ["Schema", "field_name", "invalid_arguments", "nodes", "too_costly"]

#: The native validator's worst case for one node and one value.
_SECONDS_PER_NODE = 2e-8
#: A check that cannot take longer than this is not timed.
_NEGLIGIBLE_SECONDS = 3e-4
#: The native check of `uniqueItems` is quadratic for some numbers, so it gets only arguments up to this size.
_MAX_UNIQUE_SIZE = 600


class Schema:
    def __init__(self, schema: Mapping[str, Any], *, local_times: bool = True, makes_integers: bool = False) -> None:
        """Raises ValueError for a schema that is invalid or that refers to another document.

        local_times: a `date-time` or a `time` may lack its offset or its seconds, because a later check decides.
        makes_integers: `1.0` becomes `1` where only an integer may be, because no later step does that.
        """
        self.document = dict(schema)
        dialect = Dialect(self.document, local_times)
        self._is_valid = dialect.compile(self.document).is_valid
        self._root = root = Graph(self.document, dialect).root
        self._makes_integers = makes_integers and root.has_integers
        self._max_native_size = _MAX_UNIQUE_SIZE if root.has_unique else float("inf")
        self._small_size = min(2 * _NEGLIGIBLE_SECONDS / (_SECONDS_PER_NODE * root.width), self._max_native_size)

    def check(self, arguments: dict[str, Any], text: str | None = None, budget: Budget | None = None) -> bool:
        """Raise `Refused` unless the arguments match the schema. Returns whether they had to be changed.

        Values that have one meaning are changed to it, in place; see `reading.py`. `text` is the arguments as JSON.
        """
        text = to_text(arguments) if text is None else text
        has_floats = self._makes_integers and has_whole_floats(arguments, text)
        if len(text) <= self._small_size and not has_floats and self._is_valid(arguments):
            return False
        try:
            read = self._read(arguments, text, budget or Budget(), has_floats)
        except OutOfTime as error:
            raise too_costly(error) from None
        except RecursionError:
            raise invalid_arguments(["The arguments are nested too deeply to be checked"]) from None
        if read is arguments:
            return False
        arguments.clear()
        arguments.update(read)
        return True

    def _read(self, arguments: dict[str, Any], text: str, budget: Budget, has_floats: bool) -> Any:
        values = 1 + text.count(",") + text.count("[") + len(text) / 16
        max_width = budget.seconds_left() / 2 / (values * _SECONDS_PER_NODE)
        is_quick = self._root.width <= max_width and len(text) <= self._max_native_size
        is_valid = is_quick and self._is_valid(arguments)
        if is_valid and not has_floats:
            return arguments
        reading = Reading(budget, max_width, self._makes_integers, has_floats)
        read, faults = reading.visit(self._root, arguments)
        # One keyword's change may break another's rule, so what has been changed is checked again as it is.
        if not faults and read is not arguments and not (is_quick and self._is_valid(read)):
            faults = reading.exact.visit(self._root, read)[1]
        if faults:
            raise refusal(faults)
        if is_quick and not is_valid and read is arguments:  # the walk never overrules the native validator's refusal
            raise invalid_arguments(["The arguments do not fit the tool's schema"])
        return read


def nodes(schema: object) -> Iterator[dict[str, Any]]:
    """Every object within a schema, itself included."""
    if isinstance(schema, dict):
        yield schema
    for child in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list | tuple) else ():
        yield from nodes(child)
