"""Freezing a call's defaults, so that the handler gets what the approver saw, whatever is deployed in between."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

from toolfleet_contracts import arguments
from toolfleet_contracts.codes import Refused
from toolfleet_contracts.text import digest
from toolfleet_workers.tools.signatures import Arguments, PlainSignature
from toolfleet_workers.tools.templates import canonical

Path = list[str | int]


def digest_of(loaded: Arguments) -> str:
    """Equal for calls whose handlers would get equal values."""
    return digest(canonical(loaded.values))


def filled_in(loaded: Arguments, secrets: Set[str]) -> tuple[dict[str, Any], list[Path]]:
    """The arguments as plain JSON with their defaults, at any depth, and the paths of those. Secrets are left out."""
    given: dict[str, Any] = json.loads(loaded.text)
    top = _fields(loaded.args) or loaded.values
    return given, list(_fill_fields(given, top, [], secrets))


def as_sent(text: str, paths: Sequence[Path]) -> dict[str, Any]:
    """Stored arguments without the defaults that were filled in."""
    given: dict[str, Any] = json.loads(text)
    for *parents, name in paths:
        owner: Any = given
        with contextlib.suppress(LookupError, TypeError):  # the path leads into a secret that has been masked
            for step in parents:
                owner = owner[step]
            del owner[name]
    return given


def load(signature: PlainSignature, text: str, paths: Sequence[Path], wanted: str) -> Arguments:
    """Stored arguments for the handler. The frozen defaults are used if the present ones miss the `wanted` digest.

    Raises `Refused` if the tool no longer takes them.
    """
    if not paths:
        return signature.load(text, json.loads(text))
    given = as_sent(text, paths)
    try:
        sent = signature.load(arguments.to_text(given), given)
    except Refused:
        return signature.load(text, json.loads(text))
    if digest_of(sent) == wanted:
        return sent
    try:
        frozen = signature.load(text, json.loads(text))
    except Refused:
        return sent
    _keep_unset(*(each.args if isinstance(each.args, BaseModel) else each.values for each in (frozen, sent)))
    return frozen


def _fields(value: Any) -> dict[str, Any] | None:
    """By the names that JSON has for them, the fields of something that can have defaults."""
    if isinstance(value, BaseModel):
        return {
            field.validation_alias if isinstance(field.validation_alias, str) else name: getattr(value, name)
            for name, field in type(value).model_fields.items()
        }
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return None


def _fill_fields(given: dict[str, Any], fields: Mapping[str, Any], path: Path, secrets: Set[str]) -> Iterator[Path]:
    for name, value in fields.items():
        if name in secrets:
            continue
        if name in given:
            yield from _fill(given[name], value, [*path, name], secrets)
            continue
        with contextlib.suppress(ValueError, Refused):  # a default that is not JSON, such as a sentinel
            default = to_jsonable_python(value, by_alias=True)
            arguments.canonical({name: default})
            given[name] = default
            yield [*path, name]


def _fill(given: Any, value: Any, path: Path, secrets: Set[str]) -> Iterator[Path]:
    value = value.root if isinstance(value, RootModel) else value
    if isinstance(given, list) and isinstance(value, list | tuple) and len(given) == len(value):
        for index, item in enumerate(value):
            yield from _fill(given[index], item, [*path, index], secrets)
    elif isinstance(given, dict) and (fields := _fields(value)) is not None:
        yield from _fill_fields(given, fields, path, secrets)
    elif isinstance(given, dict) and isinstance(value, Mapping) and len(given) == len(value):
        # By order, since a key may have become a number or an enum.
        yield from _fill_fields(given, dict(zip(given, value.values(), strict=True)), path, secrets)


def _keep_unset(frozen: Any, sent: Any) -> None:
    """A field that the model left out stays unset, so that `exclude_unset=True` does not send its default."""
    if isinstance(frozen, BaseModel) and isinstance(sent, BaseModel):
        frozen.model_fields_set.intersection_update(sent.model_fields_set)
    frozen, sent = _fields(frozen) or frozen, _fields(sent) or sent
    if isinstance(frozen, Mapping) and isinstance(sent, Mapping):
        for name in frozen.keys() & sent.keys():
            _keep_unset(frozen[name], sent[name])
    elif isinstance(frozen, list | tuple) and isinstance(sent, list | tuple):
        for pair in zip(frozen, sent, strict=False):
            _keep_unset(*pair)


def declared(schema: Any, path: str = "") -> Iterator[str]:
    """Each default in a schema, with its place."""
    for name, node in sorted(schema.items()) if isinstance(schema, dict) else enumerate(schema):
        if name == "default":
            yield f"{path}={json.dumps(node, sort_keys=True, default=str)}"
        elif isinstance(node, dict | list):
            yield from declared(node, f"{path}/{name}")
