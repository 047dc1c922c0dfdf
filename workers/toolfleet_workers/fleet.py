"""A fleet: a name, its tools, and the hooks that hear about their calls."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, Unpack, overload

from pydantic import PydanticUserError, ValidationError

from toolfleet_contracts import CallView
from toolfleet_contracts.text import slug
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.options import Options, ToolOptions
from toolfleet_workers.tools.signatures import FunctionSignature, PlainSignature, batch_signature
from toolfleet_workers.tools.tool import Bulk, Tool

if TYPE_CHECKING:
    from toolfleet_workers.hosting.embedded import Embedded

P = ParamSpec("P")
R = TypeVar("R")
Listener = TypeVar("Listener", bound=Callable[[CallView], Any])

_FROM_LIFESPAN: Any = object()


class Fleet:
    """
    lifespan: a function without arguments that yields once, or returns a context manager; sync or
        async. It runs on the tool loop of each worker, and what it yields is `ctx.deps`.
    settings: any of `Settings`; these beat the `TOOLFLEET_*` variables.
    """

    def __init__(self, name: str, *, lifespan: Callable[[], Any] | None = None, **settings: Any) -> None:
        if unknown := settings.keys() - Settings.model_fields.keys():
            raise TypeError(f"There is no setting {min(unknown)!r}.")
        self.name = slug(name, "fleet")
        self.lifespan = lifespan
        self.given_settings = settings
        #: By the name that models see.
        self.tools: dict[str, Tool[..., Any]] = {}
        self.listeners: dict[str, list[Callable[[CallView], Any]]] = {}
        self._by_any_name: dict[str, Tool[..., Any]] = {}

    def settings(self, **overrides: Any) -> Settings:
        return Settings.load(**self.given_settings | overrides)

    def find(self, name: str) -> Tool[..., Any] | None:
        """The tool with this name or this portable alias."""
        return self._by_any_name.get(name)

    def options_of(self, name: str) -> Options | None:
        """Those of the tool with this name, if the fleet has it."""
        return tool.options if (tool := self.find(name)) else None

    @property
    def queues(self) -> set[str]:
        return {tool.options.queue for tool in self.tools.values()}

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
        return self._register(handler, name, description or "", schema, options)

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
            with _explained(name or handler.__name__):
                if self.tools.get(getattr(child, "name", "")) is not child or child.bulk:
                    raise ValueError("its child must be an ordinary tool of this fleet")
                if merge not in ("collect", "fail_fast"):
                    raise ValueError("its items merge by collect or fail_fast")
                if options.keys() & {"effect", "batch", "isolation"}:
                    raise ValueError("effect, batch and isolation are its child's to set")
                inherited: ToolOptions = {"effect": child.options.effect, "timeout": 300, **options}
                if child.options.may_need_approval:
                    # One approval covers every item, so it is at least as strict as the child's.
                    theirs, ours = child.options.approvers, options.get("approvers")
                    if theirs and ours and not theirs.issuperset(ours):
                        raise ValueError("its approvers must be among its child's")
                    destructive = child.options.destructive or options.get("destructive", False)
                    inherited |= {"approval": True, "approvers": ours or theirs, "destructive": destructive}
            return self._register(handler, name, description, None, inherited, Bulk(child, merge))

        return register

    def mount(
        self,
        server: Any,
        *,
        prefix: str = "",
        only: Collection[str] | None = None,
        tools: Mapping[str, Mapping[str, Any]] | None = None,
        trust_errors: bool = False,
        **options: Unpack[ToolOptions],
    ) -> dict[str, Tool[..., Any]]:
        """Register an MCP server's tools, and return them by the server's names for them.

        They are writes, whatever the server says of them, unless `effect` is given.

        server: a command as a list, a URL, or anything else that `mcp.Client` takes; or a function that
            returns an `mcp.Client`.
        tools: for single tools, options that beat `options`, and `description`.
        trust_errors: the server changes nothing when it reports an error. Otherwise a write's error is `unknown`.
        """
        from toolfleet_workers.mcp.mounting import mount

        return mount(self, server, prefix, only, tools or {}, trust_errors, options)

    def on_approval_requested(self, listener: Listener) -> Listener:
        """`listener(call)` hears, at least once, of each call that starts to wait for approval."""
        self.listeners.setdefault("approval", []).append(listener)
        return listener

    def on_settled(self, listener: Listener) -> Listener:
        """`listener(call)` hears, at least once, of each call that ends, becomes unknown or is undone."""
        self.listeners.setdefault("settled", []).append(listener)
        return listener

    def embedded(self, ledger: str | Path | None = None, **settings: Any) -> "Embedded":
        """A worker inside this process, for `with` (a `Client`) or `async with` (an `AsyncClient`).

        Its ledger is the SQLite file `ledger`; else `database_url`; else `.toolfleet/<name>.db`.
        """
        from toolfleet_workers.hosting.embedded import Embedded

        return Embedded(self, self.settings(**settings), ledger)

    def testing(self, deps: Any = _FROM_LIFESPAN, **settings: Any) -> "Embedded":
        """`embedded` for tests: a temporary ledger, no environment, and tools' exceptions in their results.

        With `deps`, the fleet's `lifespan` does not run.
        """
        from toolfleet_workers.hosting.embedded import Testing

        return Testing(self, settings, None if deps is _FROM_LIFESPAN else (deps,))

    def _register(
        self,
        handler: Callable[P, R],
        name: str | None,
        description: str | None,
        schema: Mapping[str, Any] | None,
        given: ToolOptions,
        bulk: Bulk | None = None,
    ) -> Tool[P, R]:
        name = getattr(handler, "__name__", "") if name is None else name
        with _explained(name):
            options = Options.model_validate(given)
            if schema is not None:
                signature = PlainSignature(schema)
            else:
                signature = batch_signature(handler) if options.batch else FunctionSignature(handler)
            if description is None:
                description = inspect.cleandoc(handler.__doc__ or "")
            tool = Tool(handler, name, description, signature, options, bulk)
            if other := self.find(tool.name) or self.find(name):
                raise ValueError(f"models would see it as {tool.name!r}, which is taken by {other.given_name!r}")
            known = {limit.name: repr(limit) for each in self.tools.values() for limit in each.options.limits}
            for limit in options.limits:
                if known.get(limit.name, repr(limit)) != repr(limit):
                    raise ValueError(f"another tool has a different limit named {limit.name!r}")
        self.tools[tool.name] = self._by_any_name[tool.name] = self._by_any_name[name] = tool
        return tool


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        faults = (": ".join([*map(str, fault["loc"][:1]), fault["msg"]]) for fault in error.errors())
        raise ValueError(f"Cannot register the tool {name!r}: {'; '.join(faults)}.") from None
    except (ValueError, PydanticUserError) as error:
        raise ValueError(f"Cannot register the tool {name!r}: {error}.") from None
