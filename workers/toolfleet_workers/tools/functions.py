"""What an ordinary Python function says about itself: its name, its description and its parameters."""

import inspect
import re
import textwrap
import typing
from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, NamedTuple

from toolfleet_workers.tools.context import Context

#: `Context` as it is written where it is imported only for type checkers.
_CONTEXT = re.compile(r"""['"]?(Optional\[)?(toolfleet_workers\.)?Context(\[.*])?(]| \| None)?['"]?""")
#: The part of a docstring that describes parameters, in the styles of Google, NumPy and Sphinx.
_PARAMETER_SECTIONS = re.compile(
    r"^(?:Keyword )?(?:Args|Arguments|Parameters|Params):[ \t]*\n(?:[ \t]*\n|[ \t]+.*\n)+"
    r"|^Parameters\n-{3,}\n(?:(?!.+\n-{3,}\n)(?:\w+(?:, *\w+)*(?: *:.*)?|[ \t].*|)\n)+"
    r"|^:(?:param|type) .*\n(?:[ \t]+.*\n)*",
    re.MULTILINE,
)
#: Google's other headings for parameters, which the library does not know.
_OTHER_HEADINGS = ("Keyword Args", "Keyword Arguments", "Other Parameters")
_FIRST_LINE_HEADING = re.compile(r"(?:Args|Arguments|Parameters|Params):[ \t]*\n(?=\S)")


class Parameter(NamedTuple):
    name: str
    annotation: Any
    default: Any
    #: From a string in `Annotated`, or else from the docstring.
    description: str | None

    @property
    def is_context(self) -> bool:
        return is_context(self.annotation)

    @property
    def bare_type(self) -> Any:
        return (
            typing.get_args(self.annotation)[0] if typing.get_origin(self.annotation) is Annotated else self.annotation
        )


def is_context(annotation: Any) -> bool:
    """Whether it is `Context` or `Context[Deps]`, perhaps optional or annotated."""
    return any((typing.get_origin(each) or each) is Context for each in (annotation, *typing.get_args(annotation)))


def name_of(handler: Callable[..., Any]) -> str:
    return getattr(handler, "__name__", None) or getattr(_unbound(handler)[0], "__name__", "")


def description_of(handler: Callable[..., Any]) -> str:
    """The docstring, without what it says of parameters if all of that is in their own descriptions."""
    text = _docstring(handler)
    described, sections = _described(text), "".join(_PARAMETER_SECTIONS.findall(f"{text}\n"))
    if not described or described != _described(f"Summary.\n\n{sections}"):
        return text
    function, _ = _unbound(handler)
    if not described.keys() <= inspect.signature(function).parameters.keys():
        return text
    return _PARAMETER_SECTIONS.sub("", f"{text}\n").strip() or text


def parameters_of(handler: Callable[..., Any], without: Collection[str] = ()) -> Iterator[Parameter]:
    """The parameters that a caller fills in. Those that a partial has bound are not among them."""
    function, described = _unbound(handler)[0], _described(_docstring(handler))
    for name, parameter in open_parameters(handler).items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ValueError(f"its parameter {parameter} cannot be passed by name")
        if name in without:
            continue
        annotation = annotation_of(function, parameter)
        yield Parameter(name, annotation, parameter.default, _text_in(annotation) or described.get(name))


def open_parameters(handler: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    function, bound = _unbound(handler)
    if not isinstance(handler, classmethod) and not inspect.isroutine(inspect.unwrap(function)):
        raise ValueError(f"it is a {type(function).__name__}; wrap it in a function with typed parameters")
    parameters = {} if isinstance(handler, classmethod) else inspect.signature(bound).parameters
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    in_class = owner and not owner.endswith("<locals>") and next(iter(parameters), None) in ("self", "cls")
    if in_class or isinstance(handler, classmethod):
        raise ValueError(
            "it is a method, and there is no instance to call it on. Remove the decorator, and register the bound "
            f"method: fleet.tool(instance.{function.__name__})"
        )
    return {name: parameter for name, parameter in parameters.items() if name not in bound.keywords}


def annotation_of(handler: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Resolves one annotation on its own, so that one which no schema needs may fail to resolve."""
    function, _ = _unbound(handler)
    written = getattr(function, "__annotations__", {}).get(parameter.name, parameter.annotation)
    if written is parameter.empty:
        return written
    holder = SimpleNamespace(__annotations__={"it": written})
    try:
        names = getattr(inspect.unwrap(function), "__globals__", {})
        return typing.get_type_hints(holder, names, include_extras=True)["it"]
    except (NameError, AttributeError, TypeError, SyntaxError) as error:
        if isinstance(written, str) and _CONTEXT.fullmatch(written):
            return Context
        raise ValueError(f"the annotation of {parameter.name!r} must be resolvable from its module: {error}") from None


def is_partial(handler: Callable[..., Any]) -> bool:
    return _unbound(handler)[0] is not handler


def takes(function: Callable[..., Any], *shape: str, follow_wrapped: bool = False, named: Collection[str] = ()) -> bool:
    """Whether it takes this many positional arguments, and those `named`. A decorator may supply others itself."""
    try:
        inspect.signature(function, follow_wrapped=follow_wrapped).bind(*shape, **dict.fromkeys(named))
    except TypeError:
        return False
    except ValueError:  # built in, with no signature to look at
        pass
    return True


def _unbound(handler: Callable[..., Any]) -> tuple[Callable[..., Any], partial[Any]]:
    """The function within any partials, and one partial with all of their arguments."""
    inner = inspect.unwrap(handler, stop=lambda each: isinstance(each, partial))
    if not isinstance(inner, partial):
        return handler, partial(handler if callable(handler) else inner)
    function, bound = _unbound(inner.func)
    return function, partial(bound, *inner.args, **inner.keywords)


def _docstring(handler: Callable[..., Any]) -> str:
    text = handler.__doc__
    return inspect.cleandoc((_unbound(handler)[0].__doc__ if text == partial.__doc__ else text) or "")


def _described(docstring: str) -> dict[str, str]:
    if ":" not in docstring and "---" not in docstring:
        return {}
    import docstring_parser
    from docstring_parser import google

    others = [google.Section(title, "param", google.SectionType.MULTIPLE) for title in _OTHER_HEADINGS]
    has_others = any(f"\n{title}:" in docstring for title in _OTHER_HEADINGS)
    parser = google.GoogleParser([*google.DEFAULT_SECTIONS, *others]) if has_others else docstring_parser
    if heading := _FIRST_LINE_HEADING.match(docstring):  # cleaning took the indentation of the lines below it
        docstring = heading[0] + textwrap.indent(docstring[heading.end() :], "    ")
    try:
        # The library would take the first line for a summary, and strip the indentation of the lines below it.
        parameters = parser.parse(f"\n{docstring}").params
    except Exception:  # prose that only looks like one of the styles
        return {}
    # One entry may describe several parameters, as `x, y : int` does.
    return {
        name.strip(): each.description.strip()
        for each in parameters
        if each.description
        for name in each.arg_name.split(",")
    }


def _text_in(annotation: Any) -> str | None:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        texts = (getattr(part, "documentation", part) for part in reversed(parts[1:]))  # `Doc` has this attribute
        return next((text for text in texts if isinstance(text, str)), None)
    if origin in (typing.Union, UnionType) and len(parts) == 2 and type(None) in parts:
        return _text_in(parts[0]) or _text_in(parts[1])
    return None
