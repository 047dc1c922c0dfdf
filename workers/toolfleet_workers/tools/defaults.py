"""Freezes the defaults of arguments that a model left out, so that they cannot change before the call runs.

To freeze a default is to write its value into the stored arguments. A call that needs approval has all of its defaults
frozen. Any other write has only those that a factory generated, such as an id or the time. The stored call lists the
paths of its frozen defaults.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

from pydantic import BaseModel, PydanticUserError, RootModel, TypeAdapter
from pydantic_core import to_jsonable_python

from toolfleet_contracts import arguments
from toolfleet_contracts.codes import Refused
from toolfleet_contracts.text import digest
from toolfleet_workers.tools.canonical import canonical
from toolfleet_workers.tools.fields import Field, fields_of
from toolfleet_workers.tools.signatures import Arguments, PlainSignature

Path = list[str | int]


class Frozen(NamedTuple):
    """Arguments as JSON text with defaults filled in, and the paths of the filled-in values."""

    text: str
    paths: list[Path]


class _Default(NamedTuple):
    path: Path
    field: Field
    value: Any
    replace: Callable[[Any], None]

    @property
    def is_generated(self) -> bool:
        """Whether a factory made the value. An empty collection does not count, since it is the same every time."""
        return self.field.has_factory and not (isinstance(self.value, list | dict | set | tuple) and not self.value)


def digest_of(signature: PlainSignature, loaded: Arguments) -> str:
    """Return a digest that is equal for calls that ask for the same thing. Generated defaults are left out of it."""
    generated = [each for each in _defaults(signature, loaded) if each.is_generated] if signature.has_factories else ()
    try:
        for each in generated:
            each.replace(None)
        return digest(canonical(loaded.values))
    finally:
        for each in generated:
            each.replace(each.value)


def freeze(signature: PlainSignature, loaded: Arguments, secrets: Set[str], only_generated: bool = False) -> Frozen:
    """Write the defaults into the arguments, except secret ones and those that are not JSON, such as a sentinel."""
    given, paths = json.loads(loaded.text), []
    for each in _defaults(signature, loaded):
        if secrets.isdisjoint(each.path) and (each.is_generated or not only_generated):
            with contextlib.suppress(ValueError, Refused):
                _container(given, each.path)[each.path[-1]] = _as_json(each.value)
                paths.append(each.path)
    return Frozen(arguments.to_text(given) if paths else loaded.text, paths)


def as_sent(text: str, paths: Sequence[Path]) -> dict[str, Any]:
    """Stored arguments without the defaults that were filled in."""
    given: dict[str, Any] = json.loads(text)
    for path in paths:
        with contextlib.suppress(LookupError, TypeError):  # the path leads into a secret that has been masked
            del _container(given, path)[path[-1]]
    return given


def text_as_sent(stored: Frozen) -> str:
    return arguments.to_text(as_sent(*stored)) if stored.paths else stored.text


def load(signature: PlainSignature, stored: Frozen) -> Arguments:
    """Load stored arguments for the handler, restoring each frozen default that is still valid for its field's type.

    Raises `Refused` if the tool no longer accepts the arguments.
    """
    if not stored.paths:
        return signature.load(stored.text, json.loads(stored.text))
    given, frozen = as_sent(*stored), json.loads(stored.text)
    try:
        loaded = signature.load(arguments.to_text(given), given)
    except Refused:  # an argument that had a default may be required now
        return signature.load(stored.text, frozen)
    paths = set(map(tuple, stored.paths))
    for each in [each for each in _defaults(signature, loaded) if tuple(each.path) in paths]:
        wanted = _container(frozen, each.path)[each.path[-1]]
        with contextlib.suppress(ValueError, Refused, PydanticUserError):
            if _as_json(each.value) != wanted:
                # Validate by the field's type only, as pydantic runs no validators on a default. The field stays unset
                # for `exclude_unset`.
                each.replace(TypeAdapter(each.field.annotation).validate_json(json.dumps(wanted)))
    return loaded


def are_as_frozen(signature: PlainSignature, loaded: Arguments, secrets: Set[str], stored: Frozen) -> bool:
    """Whether the handler would get the frozen defaults, and no others."""
    return bool(json.loads(freeze(signature, loaded, secrets).text) == json.loads(stored.text))


def _as_json(value: Any) -> Any:
    plain = to_jsonable_python(value, by_alias=True, round_trip=True)
    arguments.canonical({"": plain})  # raises for infinity, which JSON cannot hold
    return plain


def _container(given: Any, path: Path) -> Any:
    """Return the object or list that holds the last step of `path`."""
    for step in path[:-1]:
        given = given[step]
    return given


def _defaults(signature: PlainSignature, loaded: Arguments) -> Iterator[_Default]:
    """Yield each field, at any depth, that the model left out and that therefore has its default."""
    if not signature.top_fields:
        return
    given, is_model = json.loads(loaded.text), isinstance(loaded.args, BaseModel)

    def replace(attribute: str, name: str, value: Any) -> None:
        object.__setattr__(loaded.args, attribute, value)
        loaded.values[name] = value

    for field, name in zip(signature.top_fields, list(loaded.values), strict=False):
        attribute = field.attribute if is_model else name
        yield from _of_field(given, field, getattr(loaded.args, attribute), [], partial(replace, attribute, name))


def _of_field(
    given: dict[str, Any], field: Field, value: Any, path: Path, replace: Callable[[Any], None]
) -> Iterator[_Default]:
    if name := next((name for name in field.names if name in given), None):
        yield from _within(given[name], value, [*path, name])
    else:
        yield _Default([*path, field.names[0]], field, value, replace)


def _within(given: Any, value: Any, path: Path) -> Iterator[_Default]:
    value = value.root if isinstance(value, RootModel) else value
    if isinstance(given, list) and isinstance(value, list | tuple) and len(given) == len(value):
        for index, item in enumerate(value):
            yield from _within(given[index], item, [*path, index])
    elif isinstance(given, dict) and isinstance(value, Mapping):
        # Pair the keys by order if validation has converted them, for instance to numbers or enums.
        keys = given if given.keys() <= value.keys() else value if len(given) == len(value) else ()
        for name, key in zip(given, keys, strict=False):
            yield from _within(given[name], value[key], [*path, name])
    elif isinstance(given, dict):
        for field in fields_of(type(value)):  # type: ignore[arg-type]
            replace = partial(object.__setattr__, value, field.attribute)
            yield from _of_field(given, field, getattr(value, field.attribute), path, replace)
