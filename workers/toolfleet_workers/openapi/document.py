"""Reading an OpenAPI document, and following the references within it. Nothing is ever fetched."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml

from toolfleet_contracts import ConfigurationError
from toolfleet_workers.openapi import yaml_data

Json = Mapping[str, Any]
Source = str | os.PathLike[str] | Json


class Unusable(Exception):
    """An operation cannot be a tool. The text says why."""


class Document:
    def __init__(self, source: Source) -> None:
        name = "The OpenAPI document" if isinstance(source, Mapping) else f"The file {str(source)!r}"
        self.root: Json = _checked(source if isinstance(source, Mapping) else _read(source), name)
        self._targets: dict[str, Any] = {}
        self._named: dict[str, Any] | None = None

    def target(self, reference: str) -> Any:
        if reference not in self._targets:
            self._targets[reference] = self._find(reference)
        return self._targets[reference]

    def resolved(self, value: object) -> Json:
        """An object other than a schema, with its `$ref` followed. What is written beside a `$ref` counts too."""
        beside: dict[str, Any] = {}
        followed = set()
        while isinstance(value, Mapping) and isinstance(reference := value.get("$ref"), str):
            if reference in followed:
                raise Unusable(f"the reference {reference!r} leads only to itself")
            followed.add(reference)
            beside = {key: each for key, each in value.items() if key != "$ref"} | beside
            value = self.target(reference)
        return {**mapping(value), **beside} if beside else mapping(value)

    def _find(self, reference: str) -> Any:
        if not reference.startswith("#/"):
            if (named := self._by_name().get(reference)) is not None:
                return named
            if not reference.startswith("#"):
                raise Unusable(f"it refers to {reference!r}, which is not fetched; bundle the document into one file")
        node: Any = self.root if reference.startswith("#/") else None
        for step in reference.split("/")[1:]:
            node = _child(node, unquote(step).replace("~1", "/").replace("~0", "~"))
        if node is None:
            raise Unusable(f"it refers to {reference!r}, which the document lacks")
        return node

    def _by_name(self) -> dict[str, Any]:
        """The components' schemas that have an `$id` or an `$anchor`."""
        if self._named is None:
            schemas = list(map(mapping, mapping(mapping(self.root.get("components")).get("schemas")).values()))
            marks = (("$id", ""), ("$anchor", "#"))
            self._named = {mark + text(each[key]): each for each in schemas for key, mark in marks if key in each}
        return self._named


# Real documents have nulls and wrong types in many places, so these take anything.


def mapping(value: object) -> Json:
    return value if type(value) is dict or isinstance(value, Mapping) else {}


def sequence(value: object) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, (list, tuple)) else ()


def text(value: object, limit: int | None = None) -> str:
    found = str(value).strip() if isinstance(value, (str, int, float)) else ""
    found = found if found.isascii() else found.encode(errors="replace").decode()  # JSON allows half a surrogate pair
    return found if limit is None or len(found) <= limit else f"{found[:limit].rsplit(' ', 1)[0]} …"


def flag(value: object) -> bool:
    """`yes` is true to authors who know YAML 1.1, and some put `true` in quotes."""
    return value is True or (isinstance(value, str) and value.lower() in ("true", "yes", "on"))


def _child(node: Any, step: str) -> Any:
    number = int(step) if step.isdecimal() else None
    if isinstance(node, list | tuple):
        return node[number] if number is not None and number < len(node) else None
    return node.get(step, node.get(number)) if isinstance(node, Mapping) else None


def _read(path: str | os.PathLike[str]) -> Any:
    if isinstance(path, str) and re.match(r"https?://|\s*\{|.*\n", path):
        raise ConfigurationError(
            "An OpenAPI document is given as a file's path or a dict, and not as a URL or as text. Keep a copy of it "
            "with your code, so that every worker has the same tools."
        )
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ConfigurationError(f"Cannot read the OpenAPI document {str(path)!r}: {error.strerror}.") from None
    try:
        try:
            return json.loads(data)
        except json.JSONDecodeError:
            if Path(path).suffix.lower() == ".json":  # as YAML, broken JSON can mean something else
                raise
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None
        return yaml_data.parse(data)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        why = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise ConfigurationError(f"Cannot read the OpenAPI document {str(path)!r}: {why}") from None


def _checked(root: object, name: str) -> Json:
    root = mapping(root)
    if "swagger" in root or "swaggerVersion" in root:
        raise ConfigurationError(
            f"{name} is Swagger {text(root.get('swagger', root.get('swaggerVersion')))}, and only OpenAPI 3.0 and 3.1 "
            "can be mounted. Convert it first, for example with swagger2openapi."
        )
    if not (version := text(root.get("openapi"))):
        raise ConfigurationError(f"{name} has no `openapi` field with a version, so it is not OpenAPI 3.0 or 3.1.")
    if not re.match(r"3(\.[01](\D|$)|$)", version):
        raise ConfigurationError(f"{name} is OpenAPI {version}, and only 3.0 and 3.1 can be mounted.")
    return root
