"""A JSON Schema as a graph of nodes, with its references resolved and what can be known before a value comes."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import jsonschema_rs

from toolfleet_contracts.schemas.dialect import Dialect
from toolfleet_contracts.schemas.patterns import Pattern

#: `number` here means a number with a fraction.
ALL_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}

#: The keywords that judge a value without a subschema, and whose cost is proportional to it.
_OWN = frozenset(
    {"type", "enum", "const", "format", "minLength", "maxLength", "contentEncoding", "contentMediaType"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"minItems", "maxItems", "required", "dependentRequired", "minProperties", "maxProperties"}
)
#: The first draft that has each keyword.
_SINCE = {"contains": 6, "propertyNames": 6, "const": 6, "if": 7} | dict.fromkeys(
    ("dependentSchemas", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties", "$recursiveRef"),
    2019,
)
_SINCE |= {"prefixItems": 2020, "$dynamicRef": 2020}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DATA = frozenset({"enum", "const", "default", "examples"})
_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
#: The base of a document that has no `$id`. It is never fetched.
_BASE = "file:///schema"


def type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _TYPE_NAMES.get(type(value), "")


class Node:
    """One subschema. `Graph` fills it in."""

    def __init__(self, schema: Any, dialect: Dialect) -> None:
        self.schema, self.dialect = schema, dialect
        self.keywords: dict[str, Any] = {}
        self.own: dict[str, Any] = {}
        self.pattern: Pattern | None = None
        self.unique = False
        # Subschemas for the value itself. A reference is one of `all_of`.
        self.all_of: list[Node] = []
        self.choices: list[Choice] = []
        self.negated: Node | None = None
        self.condition: tuple[Node, Node | None, Node | None] | None = None
        self.dependents: dict[str, Node] = {}
        # Subschemas for its parts.
        self.properties: dict[str, Node] = {}
        self.by_pattern: list[tuple[Pattern, Node]] = []
        self.other_properties: Node | None = None
        self.names: Node | None = None
        self.unevaluated_properties: Node | None = None
        self.prefix: list[Node] = []
        self.other_items: Node | None = None
        self.contains: Node | None = None
        self.unevaluated_items: Node | None = None

        #: Whether a reference leads here, so that one value may come here by several ways.
        self.is_shared = False
        #: What it refers to, if it is only a reference.
        self.alias: Node | None = None
        self.has_rare_keywords = False
        #: The types that a value may have here. A type that is missing is certainly refused.
        self.types = ALL_TYPES
        # These describe the node with everything below it.
        #: The most work that the native validator may do for one value, in nodes.
        self.width: float = 1
        self.has_references = self.has_unique = self.has_integers = False

    @cached_property
    def own_validator(self) -> jsonschema_rs.Validator:
        return self.dialect.compile(self.own)

    @cached_property
    def fits_whole(self) -> Callable[[Any], bool]:
        """The native check of the whole subschema. Below the root, only a node without references has one."""
        return self.dialect.compile(self.schema).is_valid

    def in_place(self) -> Iterator["Node"]:
        branches = (branch for choice in self.choices for branch in choice.branches)
        return filter(None, (*self.all_of, *branches, self.negated, *(self.condition or ()), *self.dependents.values()))

    def parts(self) -> Iterator["Node"]:
        rest = (self.other_properties, self.names, self.unevaluated_properties, self.other_items, self.contains)
        by_pattern = (node for _, node in self.by_pattern)
        return filter(None, (*self.properties.values(), *by_pattern, *self.prefix, *rest, self.unevaluated_items))

    def options(self) -> list[Any] | None:
        """The values that `enum` or `const` allows."""
        return [self.own["const"]] if "const" in self.own else self.own.get("enum")


class Choice:
    """An `anyOf` or a `oneOf`."""

    def __init__(self, branches: list[Node], only_one: bool) -> None:
        self.branches, self.only_one = branches, only_one

    @cached_property
    def tag(self) -> tuple[str, dict[str, list[Node]], list[Node]] | None:
        """A property whose text rules branches out: its name, the branches for each text, and those for any other."""
        tags = [
            {
                name: options
                for node in (branch, *branch.all_of)
                for name, field in node.properties.items()
                if (options := field.options()) and all(isinstance(option, str) for option in options)
            }
            for branch in self.branches
        ]
        names = [name for each in tags for name in each]
        name = max(dict.fromkeys(names), key=names.count, default="")
        if names.count(name) < 2:
            return None
        pairs = list(zip(self.branches, tags, strict=True))
        texts = dict.fromkeys(text for each in tags for text in each.get(name, ()))
        by_text = {text: [branch for branch, each in pairs if text in each.get(name, [text])] for text in texts}
        return name, by_text, [branch for branch, each in pairs if name not in each]


class Graph:
    def __init__(self, document: dict[str, Any], dialect: Dialect) -> None:
        self._dialect = dialect
        self._by_uri: dict[str, Any] = {_BASE: document}
        self._bases: dict[int, str] = {}
        self._dynamic_anchors: set[object] = set()
        self._index(document, _BASE)
        self._nodes: dict[int, Node] = {}
        self._unfilled: list[Node] = []
        self.root = self._node(document)
        while self._unfilled:
            self._fill(self._unfilled.pop())
        self._settle_types()
        self._measure(self.root, set())
        if any(node.unevaluated_items or node.unevaluated_properties for node in self._nodes.values()):
            self.root.width = math.inf  # the native validator repeats work for these at each level

    def _index(self, schema: Any, base: str) -> None:
        """Note the base of each subschema, and the subschema that each `$id` and anchor names."""
        if isinstance(schema, list | tuple):
            for each in schema:
                self._index(each, base)
        if not isinstance(schema, dict):
            return
        name = schema.get("id" if self._dialect.draft == 4 else "$id")
        if isinstance(name, str) and not (self._dialect.draft <= 7 and "$ref" in schema):
            base, anchor = _join(base, name)
            self._by_uri[f"{base}#{anchor}" if anchor else base] = schema
        for keyword in ("$anchor", "$dynamicAnchor"):
            if keyword in schema:
                self._by_uri[f"{base}#{schema[keyword]}"] = schema
        if dynamic := schema.get("$dynamicAnchor") or schema.get("$recursiveAnchor"):
            if str(dynamic) in self._dynamic_anchors:
                raise ValueError("a dynamic anchor that is defined twice is not supported")
            self._dynamic_anchors.add(str(dynamic))
        self._bases[id(schema)] = base
        for keyword, inner in schema.items():
            if keyword not in _DATA:
                named = keyword in _NAMED_SCHEMAS and isinstance(inner, dict)
                self._index(list(inner.values()) if named else inner, base)

    def _target(self, schema: dict[str, Any], reference: str) -> Any:
        """What a reference names, or None if that is outside the document, as a draft's own meta-schema is."""
        base, fragment = _join(self._bases.get(id(schema), _BASE), reference)
        if not fragment.startswith("/"):
            return self._by_uri.get(f"{base}#{fragment}" if fragment else base)
        if (target := self._by_uri.get(base)) is not None:
            for step in unquote(fragment).split("/")[1:]:
                target = target[step.replace("~1", "/").replace("~0", "~") if isinstance(target, dict) else int(step)]
        return target

    def _node(self, schema: Any) -> Node:
        if id(schema) not in self._nodes:
            self._nodes[id(schema)] = Node(schema, self._dialect)
            self._unfilled.append(self._nodes[id(schema)])
        return self._nodes[id(schema)]

    def _fill(self, node: Node) -> None:
        if not isinstance(node.schema, dict):
            return
        draft = self._dialect.draft
        given = {"$ref": node.schema["$ref"]} if draft <= 7 and "$ref" in node.schema else node.schema
        node.keywords = given = {name: value for name, value in given.items() if _SINCE.get(name, 0) <= draft}

        def one(keyword: str) -> Node | None:
            return self._node(given[keyword]) if keyword in given else None

        node.own = {name: value for name, value in given.items() if name in _OWN}
        node.pattern = Pattern(given["pattern"]) if "pattern" in given else None
        node.unique = bool(given.get("uniqueItems"))
        for keyword in filter(given.__contains__, _REFERENCES):
            node.has_references = True
            if (target := self._target(node.schema, given[keyword])) is None:
                node.own[keyword] = given[keyword]
            else:
                node.all_of.append(self._node(target))
                node.all_of[-1].is_shared = True
        node.all_of += map(self._node, given.get("allOf", ()))
        for keyword in filter(given.__contains__, ("anyOf", "oneOf")):
            node.choices.append(Choice(list(map(self._node, given[keyword])), only_one=keyword == "oneOf"))
        node.negated = one("not")
        node.condition = (self._node(given["if"]), one("then"), one("else")) if "if" in given else None
        for name, needed in (given.get("dependencies", {}) | given.get("dependentSchemas", {})).items():
            node.dependents[name] = self._node({"required": needed} if isinstance(needed, list | tuple) else needed)
        node.properties = {name: self._node(each) for name, each in given.get("properties", {}).items()}
        node.by_pattern = [(Pattern(key), self._node(each)) for key, each in given.get("patternProperties", {}).items()]
        node.other_properties, node.names = one("additionalProperties"), one("propertyNames")
        listed = isinstance(given.get("items"), list | tuple)
        node.prefix = list(map(self._node, given.get("items" if listed else "prefixItems", ())))
        node.other_items, node.contains = one("additionalItems" if listed else "items"), one("contains")
        node.unevaluated_properties, node.unevaluated_items = one("unevaluatedProperties"), one("unevaluatedItems")
        rare = (node.negated, node.condition, node.dependents, node.names, node.contains, node.unique, node.pattern)
        node.has_rare_keywords = any((*rare, node.unevaluated_properties, node.unevaluated_items))
        if "$ref" in given and node.all_of and given.keys() <= {"$ref", "description", "title", "default"}:
            node.alias = node.all_of[0]

    def _settle_types(self) -> None:
        for node in self._nodes.values():
            named = node.own.get("type", ALL_TYPES if node.schema is not False else ())
            node.types = frozenset([named] if isinstance(named, str) else named)
            node.types |= {"integer"} if "number" in node.types else set()
            if (options := node.options()) is not None and "" not in (listed := set(map(type_of, options))):
                node.types &= listed
        narrowed = True
        while narrowed:
            narrowed = False
            for node in reversed(self._nodes.values()):
                either = (frozenset().union(*(each.types for each in choice.branches)) for choice in node.choices)
                types = node.types.intersection(*(each.types for each in node.all_of), *either)
                narrowed, node.types = narrowed or types != node.types, types

    def _measure(self, node: Node, seen: set[Node]) -> None:
        """The native validator judges a value once for each recursive reference, so a cycle is counted once."""
        if node in seen:
            return
        seen.add(node)
        below = [*node.in_place(), *node.parts()]
        for each in below:
            self._measure(each, seen)
        patterns = filter(None, (node.pattern, *(pattern for pattern, _ in node.by_pattern)))
        node.width = (
            1
            + len(node.options() or ()) // 16
            + (100 if "multipleOf" in node.own or "$ref" in node.own else 0)
            + sum(pattern.states for pattern in patterns)
            + sum(each.width for each in (*node.in_place(), *(each for _, each in node.by_pattern)))
            + max((each.width for each in node.parts()), default=0)
        )
        node.has_references = node.has_references or any(each.has_references for each in below)
        node.has_unique = node.unique or any(each.has_unique for each in below)
        only_whole = "integer" in node.types and "number" not in node.types
        node.has_integers = only_whole or any(each.has_integers for each in below)


def _join(base: str, reference: str) -> tuple[str, str]:
    """The document and the fragment that a reference names."""
    document, fragment = urldefrag(reference)
    return urljoin(base, document) if document else base, fragment
