"""`Toolset`, and the decorators that it shares with `Fleet`."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, Unpack, cast, overload

from pydantic import PydanticUserError, ValidationError

from toolfleet_workers.tools import functions
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.dependencies import needs_of
from toolfleet_workers.tools.hooks import Hook
from toolfleet_workers.tools.layers import Layer, Middleware, merged_options
from toolfleet_workers.tools.options import Options, ToolOptions
from toolfleet_workers.tools.registry import name_taken
from toolfleet_workers.tools.signatures import FunctionSignature, PlainSignature, batch_signature
from toolfleet_workers.tools.tool import Bulk, Function, Tool
from toolfleet_workers.transactional.binding import bind

if TYPE_CHECKING:
    import httpx

    from toolfleet_workers.openapi.mounting import MountedApi

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound=Middleware)

#: A bulk tool only lists items, so these options of a toolset are for its child alone.
_NOT_FOR_BULK = frozenset(
    {"effect", "batch", "isolation", "memory_mb", "env", "database", "lands_within", "timeout", "cache", "editable"}
)


@dataclass(frozen=True)
class _Definition:
    """All that a tool is made from. Each toolset or fleet that holds the tool makes its own from this."""

    handler: Callable[..., Any]
    name: str
    description: str | None
    plain: Callable[[], PlainSignature] | None
    bulk: Bulk | None
    #: From the outermost to the tool's own.
    layers: tuple[Layer, ...]


class ToolGroup:
    def __init__(self, options: ToolOptions) -> None:
        self._layer = Layer(options)
        self._by_own_layer: dict[Layer, Tool[..., Any]] = {}
        self._by_given_name: dict[str, Tool[..., Any]] = {}

    @overload
    def tool(self, handler: Callable[P, R], /) -> Tool[P, R]: ...
    @overload
    def tool(
        self, /, *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
    ) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
    def tool(
        self,
        handler: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> Any:
        """Register a typed function. Its docstring is the description that the model sees."""

        def register(handler: Callable[P, R]) -> Tool[P, R]:
            return self._register(handler, name, description, None, options)

        return register(handler) if handler else register

    def add_tool(
        self,
        *,
        name: str,
        description: str,
        schema: Mapping[str, Any],
        handler: Callable[P, R],
        **options: Unpack[ToolOptions],
    ) -> Tool[P, R]:
        """Register `handler(ctx, arguments: dict)` under a plain JSON Schema."""
        return self._register(handler, name, description or "", partial(PlainSignature, schema), options)

    def bulk(
        self,
        child: Tool[..., Any],
        *,
        merge: Literal["collect", "fail_fast"] = "collect",
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> Callable[[Callable[P, R]], Tool[P, R]]:
        """Register a generator that changes nothing itself, and yields pages of arguments for `child`."""

        def register(handler: Callable[P, R]) -> Tool[P, R]:
            if isinstance(child, Tool) and child.is_stand_in:
                return cast("Tool[P, R]", stand_in(child.name))
            with _explained(name or functions.name_of(handler)):
                if not isinstance(child, Tool) or child.bulk or child.layers[-1] not in self._by_own_layer:
                    raise ValueError("its child must be an ordinary tool of this fleet or toolset")
                if merge not in ("collect", "fail_fast"):
                    raise ValueError("its items merge by collect or fail_fast")
                if options.keys() & {"effect", "batch", "isolation", "database", "cache"}:
                    raise ValueError("effect, batch, isolation, database and cache are its child's to set")
            return self._register(handler, name, description, None, options, Bulk(child, merge))

        return register

    def mount_openapi(
        self,
        document: str | PathLike[str] | Mapping[str, Any],
        *,
        base_url: str | None = None,
        prefix: str = "",
        only: Collection[str] | None = None,
        tools: Mapping[str, Mapping[str, Any]] | None = None,
        auth: Callable[[Context[Any]], Mapping[str, str] | Awaitable[Mapping[str, str]]] | None = None,
        headers: Mapping[str, str] | None = None,
        hidden: Collection[str] = (),
        shown: Collection[str] = (),
        idempotency_header: str | None = None,
        transport: "Callable[[], httpx.AsyncBaseTransport] | None" = None,
        max_response_bytes: int = 8 * 1024 * 1024,
        max_schema_bytes: int = 24 * 1024,
        **options: Unpack[ToolOptions],
    ) -> "MountedApi":
        """Register the operations of an OpenAPI 3.0 or 3.1 document, and return their tools by `operationId`.

        document: the path of a JSON or YAML file, or its content as a dict.
        tools: for single tools, options that beat `options`, and `description`.
        auth: `auth(ctx)`, sync or async, returns a call's credentials by the names of their headers or parameters.
        headers: sent with every request. They are not secret, and the model cannot set them.
        hidden: further parameters that the model must not see, and that `auth` may fill.
        shown: parameters that only sound like credentials, and are the model's to fill.
        idempotency_header: what this API calls `Idempotency-Key`.
        transport: makes the httpx transport, such as one with a client certificate.
        """
        from toolfleet_workers.openapi.mounting import MountSettings, mount

        def add_tool(
            name: str, signature: PlainSignature, handler: Any, description: str, **given: Unpack[ToolOptions]
        ) -> Tool[..., Any]:
            return self._register(handler, name, description or "", lambda: signature, given)

        settings = MountSettings(
            base_url,
            auth,
            headers or {},
            hidden,
            shown,
            idempotency_header,
            transport,
            max_response_bytes,
            max_schema_bytes,
        )
        return mount(add_tool, document, settings, prefix, only, tools or {}, options)

    def include(self, toolset: "Toolset", *, prefix: str = "") -> None:
        """Add a toolset's tools, and any that it gets later, with `prefix` before their names."""
        if toolset is self or (isinstance(self, Toolset) and self.is_within(toolset)):
            raise ValueError(f"The toolset {toolset.name!r} would include itself.")
        for definition in toolset.definitions:
            self._add(definition, prefix)
        toolset.included_in.append((self, prefix))

    def middleware(self, middleware: M) -> M:
        """`await middleware(call, proceed)` wraps each attempt at a handler. The first one added is the outermost."""
        is_async = inspect.iscoroutinefunction(middleware) or inspect.iscoroutinefunction(type(middleware).__call__)
        if not (is_async and functions.takes(middleware, "call", "proceed")):
            raise ValueError("A middleware is an async function of (call, proceed), also for tools that are not async.")
        self._layer.add_middleware(middleware)
        return middleware

    def _keep(self, tool: Tool[..., Any], definition: _Definition) -> None:
        raise NotImplementedError

    def _register(
        self,
        handler: Callable[P, R],
        name: str | None,
        description: str | None,
        plain: Callable[[], PlainSignature] | None,
        given: ToolOptions,
        bulk: Bulk | None = None,
    ) -> Tool[P, R]:
        name = functions.name_of(handler) if name is None else name
        return cast("Tool[P, R]", self._add(_Definition(handler, name, description, plain, bulk, (Layer(given),))))

    def _add(self, inner: _Definition, prefix: str = "") -> Tool[..., Any]:
        bulk = inner.bulk and replace(inner.bulk, child=self._own_copy(inner.bulk.child, prefix))
        definition = replace(inner, name=prefix + inner.name, layers=(self._layer, *inner.layers), bulk=bulk)
        with _explained(definition.name):
            tool = _make(definition)
            self._keep(tool, definition)
        self._by_own_layer[definition.layers[-1]] = self._by_given_name[definition.name] = tool
        return tool

    def _own_copy(self, tool: Tool[..., Any], prefix: str) -> Tool[..., Any]:
        """A toolset that is included twice gives two copies of each tool, and only their names tell them apart."""
        named = self._by_given_name.get(prefix + tool.given_name)
        return named if named and named.layers[-1] is tool.layers[-1] else self._by_own_layer[tool.layers[-1]]


class Toolset(ToolGroup):
    """Tools that are defined without a fleet. Any option of a tool may be given here, as a default for them all."""

    def __init__(self, name: str, **options: Unpack[ToolOptions]) -> None:
        if unknown := options.keys() - Options.model_fields.keys():
            raise TypeError(f"There is no tool option {min(unknown)!r}.")
        if options.get("roles") is not None:  # a tool's own would hide a mistake here
            with _explained(f"{name}.*"):
                Options.model_validate({"roles": options["roles"]})
        super().__init__(options)
        self.name = name
        self.tools: dict[str, Tool[..., Any]] = {}
        self.definitions: list[_Definition] = []
        self.included_in: list[tuple[ToolGroup, str]] = []

    def authorize(self, hook: Function) -> Function:
        """`hook(ctx, args)` must return True for every call to these tools, before their own hooks are asked."""
        self._layer.add_hook("authorize", Hook.named("authorize", hook, self.name))
        return hook

    def check(self, hook: Function) -> Function:
        """`hook(ctx, args)` runs before each of these tools' own `check` and its handler."""
        self._layer.add_hook("check", Hook.named("check", hook, self.name))
        return hook

    def is_within(self, other: "Toolset") -> bool:
        return any(
            each is other or (isinstance(each, Toolset) and each.is_within(other)) for each, _ in self.included_in
        )

    def _keep(self, tool: Tool[..., Any], definition: _Definition) -> None:
        if other := self.tools.get(tool.name):
            raise name_taken(tool, other)
        for group, prefix in self.included_in:
            group._add(definition, prefix)
        self.tools[tool.name] = tool
        self.definitions.append(definition)


def stand_in(name: str) -> Tool[..., Any]:
    """Returns a tool that takes any hook and is in no fleet, so that an application can load without a mounted one."""
    plain = partial(PlainSignature, {"type": "object"})
    tool = _make(_Definition(lambda ctx, arguments: None, name, "Not mounted.", plain, None, (Layer({}),)))
    tool.is_stand_in = True
    return tool


def _make(definition: _Definition) -> Tool[..., Any]:
    handler, plain, layers = definition.handler, definition.plain, definition.layers
    options = _bulk_options(layers, definition.bulk.child.options) if definition.bulk else merged_options(layers)
    needs, binding = needs_of(handler), None
    hidden = [need.name for need in needs]
    if options.database is not None:
        if plain and not isinstance(options.database, str):
            raise ValueError("only a typed function can be given a SQLAlchemy transaction")
        binding = bind(options.database, handler, needs)
        hidden += filter(None, [binding.parameter])
    if plain:
        signature = plain()
    else:
        signature = batch_signature(handler, hidden) if options.batch else FunctionSignature(handler, hidden)
    description = functions.description_of(handler) if definition.description is None else definition.description
    tool = Tool(handler, definition.name, description, signature, options, definition.bulk, layers, needs)
    tool.binding = binding
    tool.join_layers()
    return tool


def _bulk_options(layers: Sequence[Layer], child: Options) -> Options:
    *outer, own = layers
    shared: list[Any] = [{k: v for k, v in each.options.items() if k not in _NOT_FOR_BULK} for each in outer]
    inherited: ToolOptions = {"effect": child.effect, "timeout": 300, **own.options}
    if child.confirm:
        inherited["confirm"] = True
    if child.approval or child.destructive:
        # One approval covers every item, so it is at least as strict as the child's.
        theirs, ours = child.approvers, own.options.get("approvers")
        if theirs and ours and not theirs.issuperset(ours):
            raise ValueError("its approvers must be among its child's")
        destructive = child.destructive or own.options.get("destructive", False)
        inherited |= {"approval": True, "approvers": ours or theirs, "destructive": destructive}
        needed = own.options.get("approvals_needed", child.approvals_needed)
        if callable(child.approvals_needed) and "approvals_needed" not in own.options:
            raise ValueError("its child's approvals_needed is a function of one item, so it needs its own")
        least = 1 if callable(child.approvals_needed) else child.approvals_needed
        if least > 1 and (callable(needed) or needed < least):
            raise ValueError("its approvals_needed must be a number, and at least its child's")
        inherited["approvals_needed"] = needed
    return merged_options([*map(Layer, shared), Layer(inherited)])


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        faults = (": ".join([*map(str, fault["loc"][:1]), fault["msg"]]) for fault in error.errors())
        raise ValueError(f"Cannot register the tool {name!r}: {'; '.join(faults)}.") from None
    except (ValueError, PydanticUserError) as error:
        raise ValueError(f"Cannot register the tool {name!r}: {error}.") from None
