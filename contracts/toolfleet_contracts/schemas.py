"""Checking arguments against a JSON Schema, and telling the model what to correct.

Messages name fields and rules, never values: they are stored, and a value may be a secret.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

import jsonschema_rs
from jsonschema_rs import ValidationError

from toolfleet_contracts.codes import Code, Refused

MAX_FAULTS = 20


class Schema:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        """Raises ValueError for a schema that is invalid or that refers to another document."""
        self.document = dict(schema)
        self._validator = jsonschema_rs.validator_for(
            self.document, validate_formats=True, offline=True, mask="the value"
        )

    def check(self, arguments: dict[str, Any]) -> bool:
        """Raise `Refused` unless the arguments match the schema. Returns whether they had to be changed.

        Strict mode sends `null` for an optional field that the model left out, so a `null` that
        the schema forbids is removed, in place.
        """
        if self._validator.is_valid(arguments):
            return False
        for *parents, name in set(_forbidden_nulls(self._validator.iter_errors(arguments))):
            owner: Any = arguments
            for step in parents:
                owner = owner[step]
            del owner[name]
        errors = self._validator.iter_errors(arguments)
        if faults := list(islice((fault for error in errors for fault in self._explain(error)), MAX_FAULTS + 1)):
            raise invalid_arguments(faults)
        return True

    def _explain(self, error: ValidationError) -> Iterator[str]:
        path, detail = error.instance_path, error.kind.as_dict()
        match error.kind.name:
            case "required":
                yield f"{field_name([*path, detail['property']])} is required{self._hint(error)}"
            case "additionalProperties" | "unevaluatedProperties":
                for name in detail["unexpected"]:
                    yield f"{field_name([*path, name])} is not a known argument"
            case "anyOf" | "oneOf" if len(branches := _plausible_branches(error)) == 1:
                for inner in branches[0]:
                    yield from self._explain(inner)
            case _:
                yield f"{field_name(path)} {_rule(error)}"

    def _hint(self, missing: ValidationError) -> str:
        """A missing field's type or allowed values, for the message, if the schema gives them."""
        node: Any = self.document
        try:
            for step in [*missing.schema_path[:-1], "properties", missing.kind.as_dict()["property"]]:
                node = node[step]
            if "$ref" in node:
                node = self.document["$defs"][node["$ref"].removeprefix("#/$defs/")]
            return f" (one of {_listed(node['enum'])})" if "enum" in node else f" ({node['type']})"
        except (LookupError, TypeError):
            return ""


def invalid_arguments(faults: Sequence[str]) -> Refused:
    more = "; and more" if len(faults) > MAX_FAULTS else ""
    return Refused(Code.INVALID_ARGUMENTS, f"{'; '.join(faults[:MAX_FAULTS])}{more}.")


def nodes(schema: object) -> Iterator[dict[str, Any]]:
    """Every object within a schema, itself included."""
    if isinstance(schema, dict):
        yield schema
    for child in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list | tuple) else ():
        yield from nodes(child)


def field_name(path: Sequence[str | int]) -> str:
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in path)
    return f"`{name.removeprefix('.')}`" if name else "The arguments"


def _branches(error: ValidationError) -> list[list[ValidationError]]:
    return error.kind.as_dict().get("context", []) if error.kind.name in ("anyOf", "oneOf") else []


def _plausible_branches(error: ValidationError) -> list[list[ValidationError]]:
    """The errors of each `anyOf` or `oneOf` alternative whose type matches the value's."""
    return [
        branch
        for branch in _branches(error)
        if not any(inner.kind.name == "type" and inner.instance_path == error.instance_path for inner in branch)
    ]


def _rule(error: ValidationError) -> str:
    """The rule that a value broke, as the end of a sentence."""
    detail = error.kind.as_dict()
    match error.kind.name:
        case "type":
            return f"must be of type {' or '.join(detail['types'])}"
        case "enum":
            return f"must be one of {_listed(detail['options'])}"
        case "format":
            return f"must be a valid {detail['format']}"
    firsts = [branch[0] for branch in _branches(error) if branch]
    if firsts and all(first.instance_path == error.instance_path for first in firsts):
        return ", or ".join(dict.fromkeys(map(_rule, firsts)))
    return f"is invalid: {error.message}"


def _listed(options: Iterable[object]) -> str:
    return ", ".join(json.dumps(option, ensure_ascii=False) for option in options)


def _forbidden_nulls(errors: Iterable[ValidationError]) -> Iterator[tuple[str | int, ...]]:
    for error in errors:
        path = error.instance_path
        if error.instance is None and path and ("properties", path[-1]) in pairwise(error.evaluation_path):
            yield tuple(path)
        else:
            for branch in _branches(error):
                yield from _forbidden_nulls(branch)
