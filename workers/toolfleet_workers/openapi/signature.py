"""An operation's arguments as a JSON Schema of bounded size.

Schemas are taken from the top down, level by level, until the size is used up. What lies deeper keeps only its type,
and the upstream checks the rest. A schema that is used once is written in place, and a shared one under `$defs`.
"""

import re
from collections import deque
from collections.abc import Mapping, Sequence, Set
from functools import cached_property
from typing import Any, NamedTuple

from toolfleet_contracts.budget import Budget
from toolfleet_contracts.schemas import Schema
from toolfleet_workers.openapi.keywords import is_usable_pattern
from toolfleet_workers.openapi.schemas import Node
from toolfleet_workers.tools.signatures import PlainSignature

_MAX_DEPTH = 24
#: A schema without children is repeated if it is at most this long, since a reference would save little.
_SHORT = 160
#: The bytes of a reference, or of a schema that keeps only its type.
_MENTION = 32


class Argument(NamedTuple):
    node: Node
    required: bool
    description: str


class OperationSignature(PlainSignature):
    """It writes and compiles its schema at first use. A process seldom calls all of a large document's operations."""

    def __init__(self, arguments: Mapping[str, Argument], max_bytes: int) -> None:
        self._arguments = arguments
        self.schema = _LazySchema(arguments, max_bytes)

    @property
    def names(self) -> set[str]:
        return set(self._arguments)

    def secrets(self, named: Set[str]) -> set[str]:
        """They include the fields of schemas that are too deep to be declared."""
        marked = {name for name, argument in self._arguments.items() if argument.node.is_secret}
        return marked.union(named, *(argument.node.secrets for argument in self._arguments.values()))


class _LazySchema(Schema):
    def __init__(self, arguments: Mapping[str, Argument], max_bytes: int) -> None:
        self._arguments, self._max_bytes = arguments, max_bytes

    @cached_property
    def document(self) -> dict[str, Any]:  # type: ignore[override]
        return _Writer([each.node for each in self._arguments.values()], self._max_bytes).document(self._arguments)

    @cached_property
    def _compiled(self) -> Schema:
        # APIs declare `date-time` for values that may lack an offset, so the upstream decides about that.
        return Schema(self.document, local_times=True, makes_integers=True)

    def check(self, arguments: dict[str, Any], text: str | None = None, budget: Budget | None = None) -> bool:
        return self._compiled.check(arguments, text, budget)


class _Writer:
    def __init__(self, roots: Sequence[Node], max_bytes: int) -> None:
        self._whole: set[Node] = set()
        self._shared: set[Node] = set()
        self._names: dict[Node, str] = {}
        self._unwritten: list[Node] = []
        # The arguments themselves are always declared.
        always = set(roots)
        waiting = deque((root, 0) for root in roots)
        while waiting:
            node, depth = waiting.popleft()
            children, is_repeat = node.children, node in self._whole
            cost = node.size + _MENTION * (len(children) - 1)
            if is_repeat and (children or node.size > _SHORT or cost > max_bytes):
                self._shared.add(node)
                continue
            if node not in always and (cost > max_bytes or depth > _MAX_DEPTH):
                continue
            max_bytes = max(max_bytes - cost, 0)
            self._whole.add(node)
            if node.target:
                always.update(children if node in always else ())
                waiting.appendleft((node.target, depth + 1))
            elif children:
                waiting.extend((child, depth + 1) for child in children)

    def document(self, arguments: Mapping[str, Argument]) -> dict[str, Any]:
        properties = {
            name: self._use(each.node) | ({"description": each.description} if each.description else {})
            for name, each in arguments.items()
        }
        made = {"type": "object", "properties": properties, "additionalProperties": False}
        if required := [name for name, each in arguments.items() if each.required]:
            made["required"] = required
        definitions = {self._names[node]: self._written(node) for node in self._unwritten}  # the list grows meanwhile
        return made | {"$defs": definitions} if definitions else made

    def _use(self, node: Node) -> dict[str, Any]:
        if node not in self._whole:
            while node.target:
                node = node.target
            return {"type": node.keywords["type"]} if "type" in node.keywords else {}
        if node not in self._shared:
            return self._written(node)
        if node not in self._names:
            name = re.sub(r"\W+", "_", node.name, flags=re.ASCII)[-48:] or "shared"
            while name in self._names.values():
                name += f"_{len(self._names)}"
            self._names[node] = name
            self._unwritten.append(node)
        return {"$ref": f"#/$defs/{self._names[node]}"}

    def _written(self, node: Node) -> dict[str, Any]:
        if not node.children and "pattern" not in node.keywords:
            return node.keywords  # shared by all the tools that have it, since nothing changes a schema in place
        made = (self._use(node.target) if node.target else {}) | node.keywords
        if "pattern" in made and not is_usable_pattern(made["pattern"]):
            del made["pattern"]
        if node.properties:
            made["properties"] = {name: self._use(each) for name, each in node.properties.items()}
        made |= {keyword: self._use(each) for keyword, each in node.members.items()}
        if node.prefix_items:
            made["prefixItems"] = list(map(self._use, node.prefix_items))
        unions = [{"anyOf": list(map(self._use, union))} for union in node.unions]
        return made | ({"allOf": unions} if len(unions) > 1 else unions[0] if unions else {})
