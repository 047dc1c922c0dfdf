"""Finding the names of a tool's secret fields, at any depth of its arguments."""

import typing
from collections.abc import Iterator, Mapping, Set
from typing import Any

from pydantic import BaseModel, RootModel

from toolfleet_contracts.arguments import SECRET_TYPES
from toolfleet_contracts.schemas import nodes
from toolfleet_workers.tools.fields import fields_of


def in_schema(document: Mapping[str, Any]) -> set[str]:
    """The properties that a JSON Schema marks as passwords or as write-only."""
    return {
        name
        for node in nodes(document)
        if isinstance(properties := node.get("properties"), dict)
        for name, field in properties.items()
        if _is_marked(field, document, set())
    }


def in_model(model: type[BaseModel], named: Set[str]) -> Iterator[str]:
    """Every name and alias of each field that has one of pydantic's secret types, or is among `named`."""
    classes = {node["cls"] for node in nodes(model.__pydantic_core_schema__) if isinstance(node.get("cls"), type)}
    for owner in classes:
        for field in fields_of(owner):
            if not named.isdisjoint([field.attribute, *field.names]) or _is_secret_type(field.annotation, set()):
                # At the top level only the JSON names count: a function's model has placeholder attributes (f0, f1,
                # ...).
                yield from field.names if owner is model else [field.attribute, *field.names]


def _is_marked(field: object, document: Mapping[str, Any], followed: set[str]) -> bool:
    if isinstance(field, list):
        return any(_is_marked(each, document, followed) for each in field)
    if not isinstance(field, dict):
        return False
    if field.get("format") == "password" or field.get("writeOnly") is True:
        return True
    inner = [field.get(name) for name in ("anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalProperties")]
    if isinstance(ref := field.get("$ref"), str) and ref not in followed:
        followed.add(ref)
        target: Any = document
        for step in ref.split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        inner.append(target)
    return _is_marked(inner, document, followed)


def _is_secret_type(annotation: Any, seen: set[int]) -> bool:
    if annotation is None or id(annotation) in seen:
        return False
    seen.add(id(annotation))
    kind = typing.get_origin(annotation) or annotation
    if isinstance(kind, type) and issubclass(kind, SECRET_TYPES):
        return True
    inner = [*typing.get_args(annotation), getattr(kind, "__value__", None), getattr(kind, "__supertype__", None)]
    if isinstance(kind, type) and issubclass(kind, RootModel):
        inner.append(kind.model_fields["root"].annotation)
    return any(_is_secret_type(each, seen) for each in inner)
