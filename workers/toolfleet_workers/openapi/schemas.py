"""A document's schemas as one graph of what a request may hold.

Each schema is converted once, however many references or YAML aliases lead to it, so cycles and shared components cost
nothing more. `allOf` is merged, and `readOnly` properties are left out. Rules that are not kept are the upstream's.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from toolfleet_contracts import ConfigurationError
from toolfleet_workers.openapi.document import Document, Json, Unusable, flag, mapping, sequence
from toolfleet_workers.openapi.keywords import allow_null, own_keywords, types_of

#: Beside a reference, these say something about one use of a schema, and do not make a new one.
_ANNOTATIONS = frozenset({"description", "default", "deprecated", "writeOnly"})
_STRUCTURE = frozenset({"properties", "required", "items", "prefixItems", "additionalProperties", "anyOf", "oneOf"})
_MOST_NODES = 500_000
_NULL: Json = {"type": "null"}
_ANYTHING: Json = {}


@dataclass(eq=False, repr=False, slots=True)
class Node:
    name: str = ""
    keywords: dict[str, Any] = field(default_factory=dict)
    properties: dict[str, "Node"] = field(default_factory=dict)
    #: `items` and `additionalProperties`.
    members: dict[str, "Node"] = field(default_factory=dict)
    prefix_items: Sequence["Node"] = ()
    #: Lists of alternatives. A value must fit one of each list.
    unions: Sequence[Sequence["Node"]] = ()
    #: The node that this one only annotates.
    target: "Node | None" = None
    #: All of the above.
    children: tuple["Node", ...] = ()
    #: The bytes that it takes in a declaration, without its children.
    size: int = 0
    # These describe the node with everything below it.
    secrets: frozenset[str] = frozenset()
    fault: str | None = None

    def in_place(self) -> list["Node"]:
        """The children that judge the same value."""
        return [self.target] if self.target else [branch for union in self.unions for branch in union]

    def forms(self, with_members: bool = False) -> Iterator["Node"]:
        """Itself and all that judges the same value, and perhaps that value's items too."""
        found, seen = [self], {self}
        for node in found:
            yield node
            for each in (*node.in_place(), *((*node.members.values(), *node.prefix_items) if with_members else ())):
                if each not in seen:
                    seen.add(each)
                    found.append(each)

    @property
    def is_secret(self) -> bool:
        return any(map(_is_marked, self.forms(with_members=True))) if self.children else _is_marked(self)


class Schemas:
    def __init__(self, document: Document) -> None:
        self._document = document
        #: Each holds on to its raw schemas too, since they are known by their ids.
        self._nodes: dict[tuple[int, ...], tuple[Node, Sequence[Json]]] = {}
        self._new: list[tuple[Node, Sequence[Json]]] = []
        #: Most schemas are only a type, and one node serves for all of those that are alike.
        self._bare: dict[str, Json] = {}
        self._has_secrets = False

    def of(self, raw: object) -> Node:
        """Raises `Unusable` if a reference anywhere below it cannot be followed."""
        root = self._node([raw])
        for node, raws in self._new:  # it grows as children are found
            try:
                self._fill(node, raws)
            except Unusable as error:
                node.fault = str(error)
        new, self._new = [node for node, _ in self._new], []
        _cut_circles([node for node in new if node.target or node.unions])
        for node in new:
            node.children = (*node.in_place(), *node.properties.values(), *node.members.values(), *node.prefix_items)
        self._pass_upwards(new)
        if root.fault:
            raise Unusable(root.fault)
        return root

    def _node(self, given: Sequence[object]) -> Node:
        """The node for a value that must fit all of these schemas."""
        raws: dict[int, Json] = {}
        name = ""
        for each in given:
            raw = mapping(each) or _ANYTHING
            if len(raw) == 1 and isinstance(reference := raw.get("$ref"), str):
                try:
                    raw, name = mapping(self._document.target(reference)) or _ANYTHING, reference.rpartition("/")[2]
                except Unusable:
                    name = ""  # filling the node meets this again, and notes it
            elif len(raw) == 1 and isinstance(kind := raw.get("type"), str):
                raw = self._bare.setdefault(kind, raw)
            raws[id(raw)] = raw
        if (key := tuple(raws)) not in self._nodes:
            if len(self._nodes) > _MOST_NODES:
                raise ConfigurationError("The OpenAPI document's schemas combine in too many ways to be mounted.")
            self._nodes[key] = Node(name), list(raws.values())
            self._new.append(self._nodes[key])
        return self._nodes[key][0]

    def _fill(self, node: Node, raws: Sequence[Json]) -> None:
        if len(raws) == 1 and (annotated := _annotated(raws[0])):
            inner, node.keywords, nullable = annotated
            if isinstance(inner.get("$ref"), str):
                self._document.target(inner["$ref"])
            if nullable:
                node.unions = [[self._node([inner]), self._node([_NULL])]]
            else:
                node.target = self._node([inner])
        else:
            self._merge(node, self._parts(raws))
        node.size = len(repr(node.keywords)) + sum(len(name) + 4 for name in node.properties)
        self._has_secrets |= _is_marked(node)

    def _parts(self, raws: Sequence[object]) -> list[Json]:
        """These schemas and all that they include by `$ref` or `allOf`, each once, and each after what it includes."""
        if len(raws) == 1 and "$ref" not in (only := mapping(raws[0])) and "allOf" not in only:
            return [only]
        parts, seen = [], set()
        waiting = [(mapping(raw), False) for raw in reversed(raws)]
        while waiting:
            raw, is_opened = waiting.pop()
            if is_opened:
                parts.append(raw)
            elif raw and id(raw) not in seen:
                seen.add(id(raw))
                referred = [self._document.target(raw["$ref"])] if isinstance(raw.get("$ref"), str) else []
                included = [*referred, *sequence(raw.get("allOf"))]
                waiting += [(raw, True), *((mapping(each), False) for each in reversed(included))]
        return parts

    def _merge(self, node: Node, parts: Sequence[Json]) -> None:
        fields: dict[str, list[object]] = {}
        members: dict[str, list[object]] = {}
        required: dict[str, None] = {}
        keywords = node.keywords
        for part in parts:
            keywords |= own_keywords(part)
            if _STRUCTURE.isdisjoint(part):
                continue
            for name, each in mapping(part.get("properties")).items():
                fields.setdefault(_name(name), []).append(each)
            required |= dict.fromkeys(
                _name(name) for name in sequence(part.get("required")) if isinstance(name, str | int)
            )
            if mapping(part.get("items")):
                members.setdefault("items", []).append(part["items"])
            if prefix := sequence(part.get("prefixItems")):
                node.prefix_items = [self._node([each]) for each in prefix]
            if mapping(others := part.get("additionalProperties")):
                members.setdefault("additionalProperties", []).append(others)
            elif isinstance(others, bool):
                keywords["additionalProperties"] = others
            # The branches of real documents overlap, so `oneOf` would refuse values that their APIs take.
            for union in filter(None, (sequence(part.get("anyOf")), sequence(part.get("oneOf")))):
                if not self._is_among(union, parts):
                    node.unions = [*node.unions, [self._node([branch]) for branch in union]]
        if any(part.get("patternProperties") for part in parts):  # which is not kept, so any name must pass
            members.pop("additionalProperties", None)
            keywords.pop("additionalProperties", None)
        for name, forms in fields.items():
            if False in forms or _is_read_only(map(mapping, forms)) or _is_read_only(self._parts(forms)):
                required.pop(name, None)
            else:
                node.properties[name] = self._node(forms)
        node.members = {keyword: self._node(forms) for keyword, forms in members.items()}
        if node.unions and keywords.get("additionalProperties") is False:  # authors mean the branches' fields to pass
            del keywords["additionalProperties"]
        if required:
            keywords["required"] = list(required)
        if fields and not node.unions and not types_of(keywords):
            keywords["type"] = "object"
        if any(flag(part.get("nullable")) for part in parts):
            allow_null(keywords)
            node.unions = [[*union, self._node([_NULL])] for union in node.unions]

    def _is_among(self, union: Sequence[object], parts: Sequence[Json]) -> bool:
        """Whether a branch is being merged already, as when a subtype includes a parent that lists its subtypes."""
        references = (mapping(branch).get("$ref") for branch in union)
        targets = {id(self._document.target(each)) for each in references if isinstance(each, str)}
        return any(id(part) in targets for part in parts)

    def _pass_upwards(self, new: Sequence[Node]) -> None:
        """Gives each new node the secrets and the fault of all below it, also around cycles."""
        parents: dict[Node, list[Node]] = {}
        for node in new:
            if self._has_secrets:
                node.secrets = frozenset(name for name, each in node.properties.items() if each.is_secret)
            for child in node.children:
                parents.setdefault(child, []).append(node)
        changed = dict.fromkeys(node for node in parents if node.secrets or node.fault)
        while changed:
            child, _ = changed.popitem()
            for parent in parents.get(child, ()):
                if not child.secrets <= parent.secrets or (child.fault and not parent.fault):
                    parent.secrets, parent.fault = parent.secrets | child.secrets, parent.fault or child.fault
                    changed[parent] = None


def _name(key: object) -> str:
    """A dict may have numbers as keys, and JSON half a surrogate pair, which could not be declared."""
    return str(key).encode(errors="replace").decode()


def _is_read_only(parts: Iterable[Json]) -> bool:
    return any(flag(part.get("readOnly")) for part in parts)


def _is_marked(node: Node) -> bool:
    return node.keywords.get("format") == "password" or "writeOnly" in node.keywords


def _annotated(raw: Json) -> tuple[Json, dict[str, Any], bool] | None:
    """For a schema that only annotates one reference: that reference, the annotations, and whether it allows null."""
    if "$ref" not in raw and "allOf" not in raw:
        return None
    parts = [*map(mapping, sequence(raw.get("allOf"))), {key: each for key, each in raw.items() if key != "allOf"}]
    references = [part["$ref"] for part in parts if isinstance(part.get("$ref"), str)]
    if len(references) != 1 or any("allOf" in part or not _STRUCTURE.isdisjoint(part) for part in parts):
        return None
    keywords = {name: value for part in parts for name, value in own_keywords(part).items()}
    if keywords.get("type") == "object":
        del keywords["type"]
    if not keywords.keys() <= _ANNOTATIONS:
        return None
    return {"$ref": references[0]}, keywords, any(flag(part.get("nullable")) for part in parts)


def _cut_circles(new: Sequence[Node]) -> None:
    """Drops alternatives that lead back to their own node with no property between, which no validator could finish."""
    unvisited = set(new)
    for start in new:
        if start not in unvisited:
            continue
        unvisited.remove(start)
        path = {start: iter(start.in_place())}
        while path:
            node = next(reversed(path))
            if (child := next(path[node], None)) is None:
                del path[node]
            elif child in path:
                node.target, node.unions = None, [union for union in node.unions if child not in union]
            elif child in unvisited:
                unvisited.remove(child)
                path[child] = iter(child.in_place())
