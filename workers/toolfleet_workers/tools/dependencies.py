"""Dependencies: values that a function of the application makes for each call, such as a database session."""

import inspect
import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from toolfleet_workers.tools import functions
from toolfleet_workers.tools.injected import refuse_injected

Provider = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Marker:
    dependency: Provider | None
    use_cache: bool


def Depends(dependency: Provider | None = None, *, use_cache: bool = True) -> Any:
    """Marks a parameter whose value `dependency` returns or yields. By default that is the parameter's own type.

    use_cache: if several parameters of one call name this dependency, it runs once.
    """
    return Marker(dependency, use_cache)


class Need(NamedTuple):
    """A parameter, and what fills it: a provider, or the `Context` if that is None."""

    name: str
    provider: Provider | None
    use_cache: bool = True
    #: The parameter's type, without its `Annotated`.
    kind: Any = None


def need_of(function: Callable[..., Any], parameter: inspect.Parameter) -> Need | None:
    """Returns what fills a parameter that is marked with `Depends`, toolfleet's or FastAPI's."""
    annotation = _annotation(function, parameter)
    kind, *extras = typing.get_args(annotation) if typing.get_origin(annotation) is Annotated else (annotation,)
    if not (marker := next(filter(_is_marker, (parameter.default, *reversed(extras))), None)):
        return None
    if getattr(marker, "scopes", None):
        raise ValueError(f"{parameter.name!r} asks for OAuth scopes, which no call has. Use roles= instead")
    if not callable(provider := marker.dependency or kind) or provider is parameter.empty:
        raise ValueError(f"the dependency of {parameter.name!r} must be a function or a class")
    return Need(parameter.name, provider, marker.use_cache, kind)


def needs_of(function: Callable[..., Any]) -> tuple[Need, ...]:
    """Returns the dependencies of a handler or a hook. Raises `ValueError` if one of them could never be made."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # built in, or no function, which is refused elsewhere
        return ()
    needs = tuple(filter(None, (need_of(function, each) for each in parameters)))
    for need in needs:
        _check(need.provider, ())
    return needs


def needs_of_provider(provider: Provider) -> Iterator[Need]:
    """A provider takes only the `Context`, other dependencies and parameters with defaults, never a model's values."""
    try:
        parameters = inspect.signature(provider).parameters.values()
    except ValueError:
        return
    for parameter in parameters:
        annotation = _annotation(provider, parameter)
        if need := need_of(provider, parameter):
            yield need
        elif functions.is_context(annotation):
            yield Need(parameter.name, None)
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            refuse_injected(parameter.name, annotation, parameter.default)
            if parameter.default is parameter.empty or type(parameter.default).__module__.startswith("fastapi"):
                raise ValueError(
                    f"the dependency {functions.name_of(provider) or provider} takes {parameter.name!r}, which nothing "
                    "fills. A dependency may take `ctx: Context` and other dependencies"
                )


def with_nested(needs: Iterable[Need]) -> Iterator[Need]:
    """Yields these needs, and those of their providers at any depth."""
    for need in needs:
        yield need
        if need.provider:
            yield from with_nested(needs_of_provider(need.provider))


def _check(provider: Provider | None, path: tuple[Provider, ...]) -> None:
    if provider in path:
        raise ValueError(f"the dependency {functions.name_of(path[-1])} depends on itself")
    if provider is not None:
        for need in needs_of_provider(provider):
            _check(need.provider, (*path, provider))


def _is_marker(value: object) -> bool:
    names = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__}
    return isinstance(value, Marker) or ("fastapi", "Depends") in names


def _annotation(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """An annotation that does not resolve matters only if it would have named a dependency."""
    owner: Any = function
    if not inspect.isroutine(function) and not functions.is_partial(function):
        owner = function.__init__ if isinstance(function, type) else type(function).__call__  # type: ignore[misc]
    if not isinstance(parameter.annotation, str):
        return parameter.annotation
    try:
        return functions.annotation_of(owner, parameter)
    except ValueError:
        if "Depends(" in parameter.annotation:
            raise
        return parameter.empty
