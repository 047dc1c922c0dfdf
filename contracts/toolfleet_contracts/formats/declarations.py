"""Rewrites a tool's schema into shapes that every provider takes: one that is refused fails the whole request.

The result allows all that the original does, and a rule that has to go moves into a description. Arguments are always
checked against the original.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

_UNIONS = ("anyOf", "oneOf")
_NOT_AT_THE_ROOT = ("enum", "const", "not", "if", "then", "else")
_SCHEMA_MAPS = frozenset({"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"})
_SCHEMAS = frozenset(
    {
        "items", "prefixItems", "additionalItems", "contains", "additionalProperties", "unevaluatedProperties",
        "unevaluatedItems", "anyOf", "oneOf", "allOf", "not", "if", "then", "else",
    }
)  # fmt: skip


def portable(schema: Json) -> Json:
    """A copy with a plain object at its root, `properties` in every object, and one `items` in every array."""
    root = _flattened(schema, schema, {})
    root = described(root, {name: root.pop(name) for name in _NOT_AT_THE_ROOT if name in root})
    root |= {"type": "object", "properties": root.get("properties", {})}
    made: Json = rewritten(root, _completed)
    if any(target(made, ref) is None for ref in _references(made)):
        # A reference points into a part that has moved, so what it means is copied to a definition.
        return _with_definitions(made, schema)
    return made


def rewritten(node: Any, change: Callable[[Json], Json]) -> Any:
    """A copy of a schema with `change` applied to each schema in it, innermost first. Values such as defaults stay."""
    if isinstance(node, list):
        return [rewritten(each, change) for each in node]
    if not isinstance(node, dict):
        return node
    made = dict(node)
    for name, value in node.items():
        if name in _SCHEMA_MAPS and isinstance(value, dict):
            made[name] = {key: rewritten(each, change) for key, each in value.items()}
        elif name in _SCHEMAS:
            made[name] = rewritten(value, change)
    return change(made)


def subschemas(schema: Json) -> list[Json]:
    found: list[Json] = []

    def note(node: Json) -> Json:
        found.append(node)
        return node

    rewritten(schema, note)
    return found


def target(root: Json, ref: str) -> Any:
    """What a reference within the document points to, or None."""
    node: Any = root
    try:
        for step in unquote(ref).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return node if ref == "#" or ref.startswith("#/") else None


def described(node: Json, rules: Json) -> Json:
    """The schema, with these rules added to its description."""
    if not rules:
        return node
    text = ", ".join(f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in rules.items())
    return node | {"description": f"{node.get('description', '')} ({text})".lstrip()}


def _flattened(node: Any, root: Json, known: dict[str, Json]) -> Json:
    """One object with the properties of all the alternatives and parts of `node`. `known` holds references followed."""
    if not isinstance(node, dict):
        return {}
    made = {name: value for name, value in node.items() if name not in (*_UNIONS, "allOf", "$ref")}
    parts = [_flattened(part, root, known) for part in node.get("allOf", ())]
    if ref := node.get("$ref"):
        if ref not in known:
            known[ref] = {}  # what a reference back to this one finds
            known[ref] = _flattened(target(root, ref), root, known)
        parts.append(known[ref])
    for part in parts:
        required = _distinct([*made.get("required", ()), *part.get("required", ())])
        fields = _merged([made, part], lambda forms: {k: v for form in reversed(forms) for k, v in form.items()})
        made = part | made | {"properties": fields} | ({"required": required} if required else {})
    for union in filter(node.get, _UNIONS):
        branches = [_flattened(branch, root, known) for branch in node[union]]
        branches = [branch for branch in branches if branch.get("type") != "null"] or [{}]
        shared = [n for n in branches[0].get("required", ()) if all(n in b.get("required", ()) for b in branches)]
        made["properties"] = _merged(branches, _any_of) | made.get("properties", {})
        if required := _distinct([*made.get("required", ()), *shared]):
            made["required"] = required
        made = described(made, {union: list(map(_outline, branches))})
    return made


def _merged(objects: list[Json], combine: Callable[[list[Json]], Json]) -> Json:
    forms: dict[str, list[Json]] = {}
    for each in objects:
        for name, form in each.get("properties", {}).items():
            forms.setdefault(name, []).append(form if isinstance(form, dict) else {})
    return {name: combine(each) for name, each in forms.items()}


def _outline(branch: Json) -> Json:
    """What tells one alternative from the others: its fields, those with fixed values, and those that it requires."""
    fields = branch.get("properties", {})
    fixed = {
        name: {rule: form[rule] for rule in ("const", "enum") if rule in form} if isinstance(form, dict) else {}
        for name, form in fields.items()
    }
    rules = {name: branch[name] for name in ("description", "required", "not") if name in branch}
    return ({"properties": fixed} if fixed else {}) | rules


def _completed(node: Json) -> Json:
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if "object" in kinds and "properties" not in node:
        # Open in so many words, since servers that build a grammar take an object with `properties` for closed.
        node |= {"properties": {}, "additionalProperties": node.get("additionalProperties", True)}
    if "properties" in node:  # some providers refuse `true` as a schema, and a required name that is not a property
        fields: Json = {name: {} if form is True else form for name, form in node["properties"].items()}
        required = node["required"] if isinstance(node.get("required"), list) else ()
        node["properties"] = fields | {name: {} for name in required if name not in fields}
    if isinstance(node.get("items"), list):  # a tuple, as drafts before 2020-12 write it
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    if (members := node.pop("prefixItems", None)) is not None:
        rest = node.get("items", True)
        if rest is False:
            node["maxItems"] = min(len(members), node.get("maxItems", len(members)))
        closed = node.get("maxItems", len(members) + 1) <= len(members)
        node["items"] = _any_of(members if closed else [*members, rest])
        return node if node["items"] == _any_of(members[:1]) != {} else described(node, {"prefixItems": members})
    if "array" in kinds and not isinstance(node.get("items"), dict):
        node |= {"items": {}} | ({"maxItems": 0} if node.get("items") is False else {})
    return node


def _any_of(forms: list[Any]) -> Json:
    forms = _distinct([form for form in forms if form is not False])
    if not forms or any(form in (True, {}) for form in forms):
        return {}
    return dict(forms[0]) if len(forms) == 1 else {"anyOf": forms}


def _distinct(values: list[Any]) -> list[Any]:
    return list({json.dumps(value, sort_keys=True): value for value in values}.values())


def _references(schema: Json) -> Iterator[str]:
    return (ref for node in subschemas(schema) if isinstance(ref := node.get("$ref"), str) and ref.startswith("#/"))


def _with_definitions(made: Json, original: Json) -> Json:
    names: dict[str, str] = {}
    waiting: list[str] = []

    def point(node: Json) -> Json:
        if isinstance(ref := node.get("$ref"), str) and ref.startswith("#/") and target(made, ref) is None:
            if ref not in names:
                names[ref] = f"moved{len(names)}"
                waiting.append(ref)
            node["$ref"] = f"#/$defs/{names[ref]}"
        return node

    result: Json = rewritten(made, point)
    for ref in waiting:  # it grows as the copies' own references are found
        copy = rewritten(target(original, ref) or {}, lambda node: point(_completed(node)))
        result.setdefault("$defs", {})[names[ref]] = copy
    return result
