"""Refuses parameters that another framework would fill in, since here the model would choose their values.

A marker is recognised by its class's package and name, so none of those frameworks is imported.
"""

import dataclasses
import inspect
import sys
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

#: By package: the framework's name, and the classes that mark a parameter. Their subclasses count too.
#: FastAPI's Query, Path and Body are left out, because they describe what a caller may choose.
_MARKERS = {
    "langchain_core": (
        "LangChain",
        {"InjectedToolArg", "_DirectlyInjectedToolArg", "RunnableConfig", "BaseRunManager", "BaseCallbackManager"},
    ),
    "langgraph": ("LangGraph", {"ToolRuntime", "Runtime", "BaseStore", "ManagedValue"}),
    "fastapi": ("FastAPI", {"Depends", "Header", "Cookie", "SecurityScopes"}),
    "starlette": ("FastAPI", {"HTTPConnection", "Response", "BackgroundTasks"}),
    "pydantic_ai": ("pydantic-ai", {"RunContext"}),
    "agents": ("the Agents SDK", {"RunContextWrapper"}),
}


def refuse_injected(name: str, annotation: object, default: object = None) -> None:
    """Raises `ValueError` if the parameter, or a field at any depth of its type, is marked as injected."""
    seen: dict[int, object] = {}
    for path, marker in (*_parts(name, annotation, seen), (name, default)):
        kind = marker if isinstance(marker, type) else type(marker)
        if framework := _framework(kind):
            raise ValueError(
                f"{path!r} is marked for {framework} to inject ({kind.__name__}), but here the model would choose "
                "its value. Remove it and take `ctx: Context`: `ctx.actor` says who is calling, and `ctx.deps` "
                "holds your connections and clients. `Depends` works only on a function's own parameters"
            )


def _framework(kind: type) -> str | None:
    for base in kind.__mro__:
        framework, names = _MARKERS.get(base.__module__.partition(".")[0], (None, set()))
        if base.__name__ in names:
            return framework
    return None


def _parts(path: str, node: Any, seen: dict[int, object]) -> Iterator[tuple[str, object]]:
    """Every type, marker and default within an annotation, each with the dotted name of its field."""
    if node is None or id(node) in seen:
        return
    seen[id(node)] = node  # holding the object keeps its id from being reused
    yield path, node
    inner = [typing.get_origin(node), *typing.get_args(node)]
    if isinstance(node, FieldInfo):
        inner += [node.annotation, node.default, *node.metadata]
    elif isinstance(node, type):
        if _framework(node):
            return
        inner += getattr(node, "__orig_bases__", ())  # a TypedDict's bases are not in its MRO
        for name, part in _fields(node):
            yield from _parts(f"{path}.{name}", part, seen)
    elif type(node).__module__ in ("typing", "typing_extensions"):
        # What a type alias, a NewType or a TypeVar stands for.
        inner += [getattr(node, name, None) for name in ("__value__", "__supertype__", "__bound__")]
    for part in inner:
        yield from _parts(path, part, seen)


def _fields(kind: type) -> Iterator[tuple[str, object]]:
    """The annotations and defaults of a class whose fields the model would fill in."""
    names: set[str] = set()
    if issubclass(kind, BaseModel) and kind is not BaseModel:
        names = set(kind.model_fields)
        yield from kind.model_fields.items()
        generic = kind.__pydantic_generic_metadata__
        if generic["origin"]:
            parameters = generic["origin"].__pydantic_generic_metadata__["parameters"]
            yield from zip((parameter.__name__ for parameter in parameters), generic["args"], strict=False)
    elif dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            names.add(field.name)
            yield field.name, field.default
    elif issubclass(kind, dict | tuple):  # a TypedDict or a NamedTuple
        names = set(inspect.get_annotations(kind))
        yield from getattr(kind, "_field_defaults", {}).items()
    # pydantic merges a Header into a plain field, so the annotations are read as they were written.
    for base in kind.__mro__:
        for name, annotation in inspect.get_annotations(base).items() if names else ():
            if name in names:
                yield name, _resolved(annotation, base)


def _resolved(annotation: object, owner: type) -> object:
    """Resolve one annotation on its own, so that a name that cannot be resolved hides no other field's marker."""
    holder = type("Holder", (), {"__annotations__": {"field": annotation}})
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        return typing.get_type_hints(holder, module, {**module, owner.__name__: owner}, include_extras=True)["field"]
    except NameError:
        return annotation
