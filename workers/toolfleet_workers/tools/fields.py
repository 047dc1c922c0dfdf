"""The fields of a pydantic model, a dataclass or a TypedDict, in one form."""

import dataclasses
import typing
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import AliasChoices, BaseModel
from pydantic.fields import FieldInfo


class Field(NamedTuple):
    attribute: str
    #: The names that the field may have in JSON, with the usual one first.
    names: tuple[str, ...]
    annotation: Any
    has_factory: bool


@lru_cache(maxsize=1024)
def fields_of(owner: type) -> tuple[Field, ...]:
    """Return the fields of a pydantic model, a dataclass or a TypedDict. Any other class has none."""
    if issubclass(owner, BaseModel):
        return tuple(_from_pydantic(name, info) for name, info in owner.model_fields.items())
    if not (dataclasses.is_dataclass(owner) or (issubclass(owner, dict) and hasattr(owner, "__total__"))):
        return ()
    try:
        hints = typing.get_type_hints(owner)
    except NameError:  # a name that only pydantic can resolve
        hints = {}
    if not dataclasses.is_dataclass(owner):
        return tuple(Field(name, (name,), hint, False) for name, hint in hints.items())
    return tuple(
        _from_pydantic(each.name, each.default)._replace(annotation=hints.get(each.name))
        if isinstance(each.default, FieldInfo)
        else Field(each.name, (each.name,), hints.get(each.name), each.default_factory is not dataclasses.MISSING)
        for each in dataclasses.fields(owner)
        if each.init
    )


def _from_pydantic(attribute: str, info: FieldInfo) -> Field:
    alias = info.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    names = tuple(choice for choice in choices if isinstance(choice, str)) or (attribute,)
    return Field(attribute, names, info.annotation, info.default_factory is not None)
