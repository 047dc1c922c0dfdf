"""Aliases for properties such as `filter[x]`, whose names some providers refuse.

An alias depends only on the tool's schema, so a worker can restore the real name without knowing what was declared.
"""

import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from toolfleet_contracts.formats.declarations import Json, described, rewritten, subschemas, target
from toolfleet_contracts.text import digest

PORTABLE_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_OTHER_CHARACTERS = re.compile(r"[^A-Za-z0-9_]+")
#: A string, with the colon that makes it a key, or a bracket.
_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+"?)(\s*+:)?|[\[\]{}]', re.DOTALL)
_SAME_VALUE = ("anyOf", "oneOf", "allOf", "then", "else")


class PropertyNames:
    def __init__(self, schema: Json) -> None:
        self._schema = schema
        names = {name for node in subschemas(schema) for name in node.get("properties", ())}
        self._aliases: dict[str, str] = {}
        for name in sorted(name for name in names if not PORTABLE_NAME.fullmatch(name)):
            letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
            alias = _OTHER_CHARACTERS.sub("_", letters).strip("_")[:55]
            if alias in names or not alias[:1].isalpha():
                alias = f"{alias if alias[:1].isalpha() else 'field'}_{digest(name)[:8]}"
            names.add(alias)
            self._aliases[name] = alias
        self._real = {alias: name for name, alias in self._aliases.items()}

    def __bool__(self) -> bool:
        """Whether any property has an alias."""
        return bool(self._aliases)

    def declared(self) -> Json:
        """The schema with the aliases in place of those names."""
        return rewritten(self._schema, self._renamed) if self._aliases else self._schema

    def restored(self, text: str) -> str:
        """JSON text with the real name for each alias, where the schema has that property. The rest is kept."""
        return self._restored(text, [self._schema]) if self._real else text

    def _restored(self, text: str, root: list[Any]) -> str:
        #: For each object or array that is open: the schemas that apply to it, and those of the value being read.
        stack: list[tuple[list[Json], list[Any]]] = [([], root)]

        def restore(token: re.Match[str]) -> str:
            if token[0] in "{[":
                schemas = self._applying(stack[-1][1])
                members = [each for s in schemas for key in ("items", "prefixItems") for each in _listed(s.get(key))]
                stack.append((schemas, members))
            elif token[0] in "}]" and len(stack) > 1:
                stack.pop()
            elif token[2]:
                schemas, name = stack[-1][0], json.loads(token[1])
                real = self._real.get(name)
                is_alias = any(real in schema.get("properties", ()) for schema in schemas)
                stack[-1] = (schemas, [each for s in schemas for each in _value_of(s, real if is_alias else name)])
                if is_alias:
                    return json.dumps(real) + token[2]
            elif token[0].startswith(('"{', '"[')):  # an object or an array in quotes, unless text is allowed there
                schemas, inner = self._applying(stack[-1][1]), json.loads(token[0])
                is_text = any("string" in _listed(schema.get("type")) for schema in schemas)
                if schemas and not is_text and (made := self._restored(inner, schemas)) != inner:
                    return json.dumps(made)
            return token[0]

        try:
            return _TOKEN.sub(restore, text)
        except ValueError:  # not JSON, which is refused later
            return text

    def _renamed(self, node: Json) -> Json:
        if "properties" in node:
            node["properties"] = {
                self._aliases.get(name, name): described(form, {"stands for": name})
                if name in self._aliases and isinstance(form, dict)
                else form
                for name, form in node["properties"].items()
            }
        if isinstance(node.get("required"), list):
            node["required"] = [self._aliases.get(name, name) for name in node["required"]]
        if "dependentRequired" in node:
            node["dependentRequired"] = {
                self._aliases.get(name, name): [self._aliases.get(other, other) for other in others]
                for name, others in node["dependentRequired"].items()
            }
        return node

    def _applying(self, schemas: Iterable[Any]) -> list[Json]:
        """These schemas, and those that they refer to or combine."""
        found: dict[int, Json] = {}
        waiting = list(schemas)
        while waiting:
            if isinstance(node := waiting.pop(), dict) and id(node) not in found:
                found[id(node)] = node
                waiting += [each for name in _SAME_VALUE for each in _listed(node.get(name))]
                waiting += [target(self._schema, node["$ref"])] if "$ref" in node else []
        return list(found.values())


def with_aliases(schema: Json) -> Json:
    return PropertyNames(schema).declared()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _value_of(schema: Json, name: object) -> list[Any]:
    if name in schema.get("properties", ()):
        return [schema["properties"][name]]
    return [schema.get("additionalProperties"), *schema.get("patternProperties", {}).values()]
