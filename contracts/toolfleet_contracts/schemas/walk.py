"""Checking a value against a schema one node at a time, so that the work can be bounded and stopped.

A walk judges a value once for each node, stops at the first few faults, and looks at its budget at every step.
Subschemas that are certain to be quick are left to the native validator.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

from toolfleet_contracts.budget import Budget, OutOfTime
from toolfleet_contracts.schemas.faults import OWN, REQUIRED, TYPE, UNKNOWN, Fault, one_of
from toolfleet_contracts.schemas.graph import Choice, Node, type_of

#: The value as it was read, which is the same object if nothing changed, and what is wrong with it.
Outcome = tuple[Any, Sequence[Fault]]
Part = tuple[Any, Node | None]

_encode = json.JSONEncoder(sort_keys=True, check_circular=False).encode


class Walk:
    """Judges values exactly as they are. It never changes one, but its subclass `Reading` does."""

    max_faults = 1
    #: Whether a property that is `null` where its schema forbids that is left out.
    drops_nulls = False

    def __init__(self, budget: Budget, max_width: float) -> None:
        """max_width: the widest node that the native validator can check in time."""
        self.exact = self
        self._budget, self._max_width = budget, max_width
        # An entry holds its value, which keeps the id from being reused.
        self._known: dict[tuple[Node, int], tuple[Any, Outcome]] = {}

    def fits(self, node: Node, value: Any) -> bool:
        return not self.exact.visit(node, value)[1]

    def visit(self, node: Node, value: Any) -> Outcome:
        self._budget.check()
        node = node.alias or node
        if node.schema is True or (self._is_quick(node) and node.fits_whole(value)):
            return value, ()
        if type_of(value) not in node.types:
            return self._of_wrong_type(node, value)
        if not (node.is_shared and node.has_references):
            return self._apply(node, value)
        key = node, id(value)
        if key not in self._known:
            self._known[key] = value, (value, ())  # what a reference finds if it leads back here with the same value
            self._known[key] = value, self._apply(node, value)
        return self._known[key][1]

    def _is_quick(self, node: Node) -> bool:
        return not (node.has_references or node.has_unique or node.schema is False) and node.width <= self._max_width

    def _of_wrong_type(self, node: Node, value: Any) -> Outcome:
        branches = node.choices[0].branches if node.choices and "type" not in node.own else ()
        alternatives = [Fault((), TYPE, each, value) for each in branches if type_of(value) not in each.types]
        return value, [Fault((), TYPE, node, value, alternatives)]

    def _of_fitting_branches(
        self, choice: Choice, value: Any, fitting: list[Any], failing: list[Sequence[Fault]]
    ) -> Outcome:
        if len(fitting) > 1 and choice.only_one:
            return value, [Fault((), "fits more than one of the forms that it may take, and must fit exactly one")]
        return value, ()

    def _apply(self, node: Node, value: Any) -> Outcome:
        faults: list[Fault] = []
        try:
            if isinstance(value, dict):
                if node.properties or node.by_pattern or node.other_properties:
                    value = self._visit_parts(node, value, self._properties(node, value), faults)
            elif isinstance(value, list) and (node.prefix or node.other_items):
                nodes = chain(node.prefix, repeat(node.other_items))
                value = self._visit_parts(node, value, zip(range(len(value)), nodes, strict=False), faults)
            for each in node.all_of:
                if not faults:
                    value, found = self.visit(each, value)
                    faults += found
            for choice in node.choices:
                if not faults:
                    value, found = self._choose(choice, value)
                    faults += found
            if node.has_rare_keywords and not faults:
                value = self._apply_rare(node, value, faults)
        except OutOfTime:
            if not faults:
                raise
        if node.own and not node.own_validator.is_valid(value):
            faults[:0] = _own_faults(node, value)
        return value, faults[: self.max_faults]

    def _properties(self, node: Node, value: dict[str, Any]) -> Iterator[Part]:
        for name in value:
            if named := node.properties.get(name):
                yield name, named
            for pattern, each in node.by_pattern:
                self._budget.check()
                if pattern.is_in(name, self._budget):
                    named = each
                    yield name, each
            if not named:
                yield name, node.other_properties

    def _visit_parts(self, node: Node, value: Any, parts: Iterable[Part], faults: list[Fault]) -> Any:
        """Visit the properties or the items. Adds to `faults`, and returns a copy of the value if a part changed."""
        read = value
        for step, each in parts:
            if each is None or (read is not value and isinstance(step, str) and step not in read):
                continue
            part = read[step]
            if part is None and self.drops_nulls and step in node.properties and not self._takes_null(each):
                read = value.copy() if read is value else read
                del read[step]
                continue
            try:
                new, found = self.visit(each, part)
            except OutOfTime as error:
                error.path.insert(0, step)
                raise
            if found:
                unknown = each.schema is False and isinstance(step, str)
                faults += [Fault((step,), UNKNOWN)] if unknown else [fault.under(step) for fault in found]
                if len(faults) >= self.max_faults:
                    break
            elif new is not part:
                read = value.copy() if read is value else read
                read[step] = new
        return read

    def _takes_null(self, node: Node) -> bool:
        return "null" in node.types and self.fits(node, None)

    def _choose(self, choice: Choice, value: Any) -> Outcome:
        branches = choice.branches
        if isinstance(value, dict) and choice.tag and isinstance(value.get(choice.tag[0]), str):
            name, by_text, others = choice.tag
            branches = by_text.get(value[name], others)
            if not any("object" in branch.types for branch in branches):
                return value, [Fault((name,), f"must be {one_of(by_text)}", value=value[name])]
        kind, fitting, failing = type_of(value), [], []
        for branch in branches:
            if kind in branch.types:
                read, faults = self.visit(branch, value)
                if faults:
                    failing.append(faults)
                elif read is value and not choice.only_one:
                    return value, ()
                else:
                    fitting.append(read)
        if fitting:
            return self._of_fitting_branches(choice, value, fitting, failing)
        return value, _nearest(failing)

    def _apply_rare(self, node: Node, value: Any, faults: list[Fault]) -> Any:
        if node.pattern and isinstance(value, str) and not node.pattern.is_in(value, self._budget):
            faults.append(Fault((), f"must match the pattern {node.pattern.source}", value=value))
        for each in self._conditionals(node, value):
            value, found = self.visit(each, value)
            faults += found
        if node.negated and self.fits(node.negated, value):
            faults.append(Fault((), f"must not fit the schema {json.dumps(node.negated.schema)}", value=value))
        if isinstance(value, list):
            if node.unique and self._has_repeats(value):
                faults.append(Fault((), "must not have the same item twice"))
            if node.contains:
                count = sum(self.fits(node.contains, item) for item in value)
                least, most = node.keywords.get("minContains", 1), node.keywords.get("maxContains", count)
                if not least <= count <= most:
                    amount = f"at least {least}" if count < least else f"at most {most}"
                    faults.append(Fault((), f"must have {amount} items that fit {json.dumps(node.contains.schema)}"))
        elif isinstance(value, dict) and node.names:
            wrong = next((name for name in value if not self.fits(node.names, name)), None)
            if wrong is not None:
                faults.append(Fault((wrong,), f"must have a name that fits {json.dumps(node.names.schema)}"))
        if not faults and (rest := _unevaluated(node, value)):
            done = set(self._evaluated(node, value, {node}))
            value = self._visit_parts(node, value, ((step, rest) for step in _steps(value) if step not in done), faults)
        return value

    def _conditionals(self, node: Node, value: Any) -> Iterator[Node]:
        if node.condition:
            condition, then, otherwise = node.condition
            if chosen := then if self.fits(condition, value) else otherwise:
                yield chosen
        if isinstance(value, dict):
            yield from (each for name, each in node.dependents.items() if name in value)

    def _evaluated(self, node: Node, value: Any, seen: set[Node]) -> Iterator[str | int]:
        """The properties or items that a node's keywords cover, other than its own `unevaluated` one."""
        if isinstance(value, dict):
            yield from (name for name, each in self._properties(node, value) if each)
        else:
            yield from range(len(value) if node.other_items else len(node.prefix))
            if node.contains:
                yield from (index for index, item in enumerate(value) if self.fits(node.contains, item))
        optional = [each for choice in node.choices for each in choice.branches] + list(node.condition or ())[:1]
        fitting = (each for each in optional if each and self.fits(each, value))
        for each in (*node.all_of, *self._conditionals(node, value), *fitting):
            self._budget.check()
            if each not in seen:
                seen.add(each)
                yield from _steps(value) if _unevaluated(each, value) else self._evaluated(each, value, seen)

    def _has_repeats(self, items: list[Any]) -> bool:
        """Items are compared as text, because numbers can be chosen so that their hashes collide."""
        if set(map(type, items)) <= {str, int}:
            return len(set(map(repr, items))) < len(items)
        texts = set()
        for item in json.loads(_encode(items), parse_float=_whole_if_it_is):
            self._budget.check()
            texts.add(_encode(item) if isinstance(item, dict | list) else repr(item))
        return len(texts) < len(items)


def _whole_if_it_is(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _steps(value: Any) -> Iterable[Any]:
    return value if isinstance(value, dict) else range(len(value))


def _unevaluated(node: Node, value: Any) -> Node | None:
    if isinstance(value, list):
        return node.unevaluated_items
    return node.unevaluated_properties if isinstance(value, dict) else None


def _own_faults(node: Node, value: Any) -> list[Fault]:
    missing = [name for name in node.own.get("required", ()) if name not in value] if isinstance(value, dict) else ()
    return [Fault((name,), REQUIRED, node.properties.get(name)) for name in missing] or [Fault((), OWN, node, value)]


def _nearest(failing: list[Sequence[Fault]]) -> Sequence[Fault]:
    """The faults to report for a union: those of the branch that the value was most likely meant for."""
    if len(failing) == 1:
        return failing[0]

    def distance(faults: Sequence[Fault]) -> tuple[int, int]:
        misnamed = sum(len(fault.path) == 1 and fault.rule in (REQUIRED, UNKNOWN) for fault in faults)
        return misnamed, sum(len(fault.path) <= 1 for fault in faults)

    least = min(map(distance, failing), default=None)
    nearest = [faults for faults in failing if distance(faults) == least]
    if len(nearest) == 1 or (least == (0, 0) and nearest):
        return nearest[0]
    return [Fault((), "fits none of the forms that it may take", alternatives=[faults[0] for faults in nearest])]
