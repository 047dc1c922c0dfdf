"""Schemas for the providers' strict modes, each of which takes only a part of JSON Schema.

A rule that a mode lacks moves into the description, and the fleet still enforces it: arguments are
always checked against the original. A schema whose shape a mode cannot express gives None, and its
tool is declared without strict mode rather than with arguments that the model could never send.
"""

import re
from collections.abc import Sequence
from functools import reduce
from typing import Any

from toolfleet_contracts.formats.base import Json
from toolfleet_contracts.formats.declarations import described

_INEXPRESSIBLE = frozenset({"allOf", "prefixItems", "patternProperties", "$dynamicRef", "$anchor"})
_DROPPED = frozenset({"$schema", "$id", "$comment", "title", "discriminator", "writeOnly", "readOnly"})
_SHAPE = frozenset({"type", "enum", "const", "description", "$ref"})
_BOUNDS = frozenset(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"}
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
#: Strict modes do not support look-arounds, word boundaries or back references in a `pattern`.
_UNSUPPORTED_REGEX = re.compile(r"\(\?[=!<]|\\[bB1-9]")
_DEFINITION = re.compile(r"#(/(\$defs|definitions)/[^/]+)?")


class _Inexpressible(Exception):
    pass


def for_openai(schema: Json) -> Json | None:
    """OpenAI requires every field, so an optional one is made nullable. The fleet reads that null as absent.

    That cannot be done for a field in which null is a value, and another one than the field's default.
    """
    reducer = _Reducer(openai=True)
    reduced = reducer.root(schema)
    return reduced if reducer.properties <= 5000 and reducer.options <= 1000 and reducer.depth <= 10 else None


def for_anthropic(schemas: Sequence[Json]) -> list[Json | None]:
    """Anthropic's limits apply to a whole request, so tools are made strict in order, as long as they fit."""
    tools = optional = unions = 0
    reduced: list[Json | None] = []
    for schema in schemas:
        reducer = _Reducer(openai=False)
        made = None if _is_recursive(schema) else reducer.root(schema)
        if made and tools < 20 and optional + reducer.optional <= 24 and unions + reducer.unions <= 16:
            tools, optional, unions = tools + 1, optional + reducer.optional, unions + reducer.unions
            reduced.append(made)
        else:
            reduced.append(None)
    return reduced


class _Reducer:
    """Rewrites one schema for a strict mode, and counts the features that providers limit."""

    def __init__(self, openai: bool) -> None:
        self._openai = openai
        self._root: Json = {}
        self.properties = self.options = self.optional = self.unions = self.depth = 0

    def root(self, schema: Json) -> Json | None:
        self._root = schema
        try:
            plain = schema.get("type") == "object" and not schema.keys() & {"anyOf", "oneOf", "$ref", "enum", "const"}
            return self._reduce(schema, 1) if plain else None
        except _Inexpressible:
            return None

    def _reduce(self, node: Any, depth: int) -> Json:
        if not isinstance(node, dict) or node.keys() & _INEXPRESSIBLE:
            raise _Inexpressible
        if not node.keys() & {"type", "enum", "const", "anyOf", "oneOf", "$ref"}:
            raise _Inexpressible  # the schema allows any value
        rest = {name: value for name, value in node.items() if name not in _DROPPED}
        made = {name: rest.pop(name) for name in list(rest) if self._keeps(name, rest[name])}
        types = made["type"] if isinstance(made.get("type"), list) else [made.get("type")]
        self.options += len(made.get("enum", ()))
        for name in ("$defs", "definitions"):
            if name in rest:
                made[name] = {key: self._reduce(each, depth) for key, each in rest.pop(name).items()}
        if branches := rest.pop("anyOf", None) or rest.pop("oneOf", None):
            made["anyOf"] = [self._reduce(branch, depth) for branch in branches]
        self.unions += bool(branches) or len(types) > 1
        if "object" in types:
            made |= self._object(rest, depth)
        if "array" in types:
            made["items"] = self._reduce(rest.pop("items", None), depth + 1)
        made = described(made, rest)
        if "$ref" in made:
            if not _DEFINITION.fullmatch(made["$ref"]) or made.keys() - {"$ref", "description"}:
                raise _Inexpressible
            if self._openai and len(made) > 1:  # OpenAI allows no other keyword beside `$ref`
                made["anyOf"] = [{"$ref": made.pop("$ref")}]
        return made

    def _object(self, rest: Json, depth: int) -> Json:
        others, fields = rest.pop("additionalProperties", None), rest.pop("properties", None)
        required = rest.pop("required", [])
        free_form = others is None and (fields is None or (not fields and depth > 1))
        if free_form or others not in (None, False) or not set(required) <= set(fields or ()):
            raise _Inexpressible
        properties = {name: self._reduce(each, depth + 1) for name, each in (fields or {}).items()}
        optional = [name for name in properties if name not in required]
        self.properties += len(properties)
        self.optional += len(optional)
        self.depth = max(self.depth, depth)
        if self._openai:
            if any(
                fields[name].get("default", ...) is not None and self._takes_null(fields[name]) for name in optional
            ):
                raise _Inexpressible
            properties |= {name: _nullable(properties[name]) for name in optional}
            required = list(properties)
        return {"properties": properties, "required": required, "additionalProperties": False}

    def _takes_null(self, node: Any, followed: frozenset[str] = frozenset()) -> bool:
        if not isinstance(node, dict):
            return bool(node)
        if reference := node.get("$ref"):
            target = reduce(lambda parent, name: parent.get(name, {}), reference.split("/")[1:], self._root)
            return reference not in followed and self._takes_null(target, followed | {reference})
        types, branches = node.get("type", "null"), node.get("anyOf") or node.get("oneOf") or [True]
        return (
            "null" in (types if isinstance(types, list) else [types])
            and None in node.get("enum", [node.get("const")])
            and any(self._takes_null(branch, followed) for branch in branches)
        )

    def _keeps(self, name: str, value: Any) -> bool:
        if name == "format":
            return value in _FORMATS
        if name == "pattern":
            return self._openai and not _UNSUPPORTED_REGEX.search(value)
        return name in _SHAPE or (self._openai and name in _BOUNDS) or (name == "minItems" and value in (0, 1))


def _nullable(node: Json) -> Json:
    described = {"description": node.pop("description")} if "description" in node else {}
    branches = node["anyOf"] if node.keys() == {"anyOf"} else [node]
    return {"anyOf": branches if {"type": "null"} in branches else [*branches, {"type": "null"}], **described}


def _is_recursive(schema: Json) -> bool:
    uses = {
        f"#/{section}/{name}": _references(each)
        for section in ("$defs", "definitions")
        for name, each in schema.get(section, {}).items()
    }
    while leaves := [name for name, used in uses.items() if used.isdisjoint(uses)]:
        for name in leaves:
            del uses[name]
    return bool(uses) or "#" in _references(schema)


def _references(node: object) -> set[str]:
    if isinstance(node, dict):
        return ({node["$ref"]} if isinstance(node.get("$ref"), str) else set()) | _references(list(node.values()))
    return {name for child in node for name in _references(child)} if isinstance(node, list) else set()
