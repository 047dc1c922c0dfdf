"""`Fleet`: the decorators with which an application defines its tools."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from toolfleet_contracts.text import slug
from toolfleet_producers import TracePropagator
from toolfleet_producers.tracing import DEFAULT_PROPAGATORS
from toolfleet_workers.lifecycle import notices
from toolfleet_workers.mounts import Mounts
from toolfleet_workers.observer import Observer
from toolfleet_workers.observing.background import check_observer
from toolfleet_workers.settings import Settings, TestSettings
from toolfleet_workers.tools import functions
from toolfleet_workers.tools.dependencies import Provider, needs_of_provider
from toolfleet_workers.tools.options import ToolOptions
from toolfleet_workers.tools.registry import Registry, RegistryBuilder
from toolfleet_workers.tools.signatures import PlainSignature
from toolfleet_workers.tools.tool import Tool
from toolfleet_workers.toolset import ToolGroup

if TYPE_CHECKING:
    from toolfleet_workers.hosting.embedded import Embedded
    from toolfleet_workers.hosting.testing import EmbeddedForTests

Listener = TypeVar("Listener", bound=Callable[..., Any])

_FROM_LIFESPAN: Any = object()


class Fleet(ToolGroup):
    """The tools that workers run, and the code that hears about their calls.

    lifespan: a function without arguments that yields once, or returns a context manager; sync or
        async. It runs on the tool loop of each worker, and what it yields is `ctx.deps`.
    observers: instances of `Observer`, which each worker tells what happens.
    settings: any of `Settings`; these beat the `TOOLFLEET_*` variables.
    """

    def __init__(
        self,
        name: str,
        *,
        lifespan: Callable[[], Any] | None = None,
        observers: Iterable[Observer] = (),
        **settings: Any,
    ) -> None:
        if unknown := settings.keys() - Settings.model_fields.keys():
            raise TypeError(f"There is no setting {min(unknown)!r}.")
        if lifespan is not None and not functions.takes(lifespan):
            raise ValueError("A lifespan is a function without arguments.")
        super().__init__({})
        self.name = slug(name, "fleet")
        self.lifespan = lifespan
        self.observers = tuple(map(check_observer, observers))
        self.builder = RegistryBuilder(self.name)
        self.mounts = Mounts(self.name, lambda: self.settings().database_url)
        self._given_settings = settings

    def settings(self, **overrides: Any) -> Settings:
        return Settings.load(**self._given_settings | overrides)

    @property
    def registry(self) -> Registry:
        """A frozen copy of the tools and listeners that have been added so far."""
        return self.builder.build()

    @property
    def tools(self) -> Mapping[str, Tool[..., Any]]:
        """The tools, by the names that models see."""
        return self.registry.tools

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

        def add_tool(
            name: str, signature: PlainSignature, handler: Any, description: str, **given: Unpack[ToolOptions]
        ) -> Tool[..., Any]:
            return self._register(handler, name, description or "", lambda: signature, given)

        return mount(add_tool, self.mounts, server, prefix, only, tools or {}, trust_errors, options)

    def add_tool_search(self, name: str = "search_tools", **options: Unpack[ToolOptions]) -> Tool[..., Any]:
        """Register a tool with which the model searches the tools that its actor may use."""
        from toolfleet_workers.builtin.tool_search import search_tools

        return self._register(search_tools, name, None, None, {"effect": "read", **options})

    def add_result_reader(self, name: str = "read_result", **options: Unpack[ToolOptions]) -> Tool[..., Any]:
        """Register a tool with which the model reads the rest of an output that was cut."""
        from toolfleet_workers.builtin.result_reader import read_result

        tool = self._register(read_result, name, None, None, {"effect": "read", **options})
        tool.reads_results = True
        return tool

    def on_approval_requested(self, listener: Listener) -> Listener:
        """`listener(call)` or `listener(call, deps)` hears, at least once, of each call that awaits approval."""
        self.builder.add_listener(notices.APPROVAL, listener)
        return listener

    def on_settled(self, listener: Listener) -> Listener:
        """`listener(call)` hears, at least once, of each call that ends, becomes unknown or is undone."""
        self.builder.add_listener(notices.SETTLED, listener)
        return listener

    def embedded(
        self,
        ledger: str | Path | None = None,
        *,
        trace_propagators: Sequence[TracePropagator] = DEFAULT_PROPAGATORS,
        **settings: Any,
    ) -> "Embedded":
        """A worker inside this process, for `with` (a `Client`) or `async with` (an `AsyncClient`).

        Its ledger is the SQLite file `ledger`; else `database_url`; else `.toolfleet/<name>.db`.
        """
        from toolfleet_workers.hosting.embedded import Embedded

        return Embedded(
            self.builder,
            self.settings(**settings),
            self.lifespan,
            self.observers,
            ledger,
            trace_propagators=trace_propagators,
        )

    def testing(
        self,
        deps: Any = _FROM_LIFESPAN,
        *,
        overrides: Mapping[Provider, Provider] | None = None,
        trace_propagators: Sequence[TracePropagator] = DEFAULT_PROPAGATORS,
        **settings: Any,
    ) -> "EmbeddedForTests":
        """`embedded` for tests: a temporary ledger, no environment, and tools' exceptions in their results.

        With `deps`, the fleet's `lifespan` does not run. `overrides` maps dependencies to those that replace them.
        """
        from toolfleet_workers.hosting.testing import EmbeddedForTests

        # The fleet's own servers may be named in its code, and a test must never reach them.
        own = {name: value for name, value in self._given_settings.items() if not name.endswith(("_url", "_dsn"))}
        lifespan = self.lifespan if deps is _FROM_LIFESPAN else lambda: nullcontext(deps)
        for replacement in (overrides or {}).values():
            list(needs_of_provider(replacement))  # which raises if it takes what nothing fills
        loaded = TestSettings.load(**own | settings)
        return EmbeddedForTests(
            self.builder, loaded, lifespan, self.observers, overrides=overrides, trace_propagators=trace_propagators
        )

    def _keep(self, tool: Tool[..., Any], definition: object) -> None:
        self.builder.add_tool(tool)
