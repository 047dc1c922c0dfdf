"""The tools and listeners of a fleet. `RegistryBuilder` collects them, and a worker runs on a frozen `Registry`."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import MappingProxyType
from typing import Any

from toolfleet_contracts import Actor, ConfigurationError, ToolSpec
from toolfleet_workers.tools.catalog import Catalog, KnownCatalog, Listing
from toolfleet_workers.tools.controls import Controls
from toolfleet_workers.tools.hooks import Hook
from toolfleet_workers.tools.limit import Limit, Scoped
from toolfleet_workers.tools.options import Options
from toolfleet_workers.tools.search import ToolIndex
from toolfleet_workers.tools.similar_names import SimilarNames
from toolfleet_workers.tools.tool import Tool

#: How many tools a query gives, unless it has a limit.
_BEST_MATCHES = 10


def name_taken(tool: Tool[..., Any], other: Tool[..., Any]) -> ValueError:
    return ValueError(
        f"models would see it as {tool.name!r}, which is taken by {other.given_name!r}. This one is defined at "
        f"{tool.origin}, and that one at {other.origin}"
    )


@dataclass(frozen=True)
class Registry:
    #: The fleet's name.
    name: str
    #: The tools, by the names that models see.
    tools: Mapping[str, Tool[..., Any]]
    #: The listeners, by the kind of notice that they receive.
    listeners: Mapping[str, Sequence[Hook]]
    #: The application, as `--app` named it.
    app: str = ""
    known: KnownCatalog = field(default_factory=KnownCatalog)
    controls: Controls = field(default_factory=Controls)

    @property
    def catalog(self) -> Catalog:
        """All teams' tools, as last read from the ledger. For a tool that this process has, its own code holds."""
        return self.known.current

    def find(self, name: str) -> Tool[..., Any] | None:
        """Returns the tool that was registered under this name, or that models see under it."""
        return self._by_any_name.get(name)

    def nearest(self, unknown: str, actor: Actor) -> list[str]:
        """Returns the names, of tools that this actor may use, that are most like one which it cannot."""
        catalog = self.catalog
        similar = self._similar_names(catalog)
        return similar.nearest(unknown, lambda name: self._offers(self.find(name) or catalog.tools[name], name, actor))

    def specs_for(
        self,
        actor: Actor,
        tags: Collection[str] | None = None,
        only: Collection[str] | None = None,
        query: str | None = None,
        limit: int | None = None,
    ) -> list[ToolSpec]:
        """Returns the tools that this actor may use, narrowed and ranked as `ListTools` says."""
        catalog = self.catalog
        specs, named = self._specs(catalog), None if only is None else set(only)
        found = []
        for name in specs if query is None else self._index(catalog).ranked(query):
            tool = self.tools.get(name) or catalog.tools[name]
            is_named = named is None or name in named or tool.given_name in named
            if (
                is_named
                and (tags is None or not set(specs[name].tags).isdisjoint(tags))
                and self._offers(tool, name, actor)
            ):
                found.append(specs[name])
        return found[: limit or (None if query is None else _BEST_MATCHES)]

    def options_of(self, name: str) -> Options | None:
        return tool.options if (tool := self.find(name) or self.catalog.find(name)) else None

    def secrets_of(self, name: str) -> frozenset[str]:
        return frozenset(tool.secrets if (tool := self.find(name) or self.catalog.find(name)) else ())

    @cached_property
    def queues(self) -> frozenset[str]:
        return frozenset(tool.options.queue for tool in self.tools.values())

    @cached_property
    def limits(self) -> Mapping[str, Limit]:
        return {limit.name: limit for tool in self.tools.values() for limit in tool.options.limits}

    @cached_property
    def sharing_limits(self) -> Mapping[str, Sequence[Tool[..., Any]]]:
        """For each tool: itself, and the tools that share a limit with it."""
        names = {tool: {limit.name for limit in tool.options.limits} for tool in self.tools.values()}
        return {one.name: [other for other in names if other is one or names[one] & names[other]] for one in names}

    @property
    def uses_rates(self) -> bool:
        return any(limit.rate for limit in self.limits.values())

    def _offers(self, tool: Tool[..., Any] | Listing, name: str, actor: Actor) -> bool:
        return tool.visible_to(actor) and not self.controls.disables(name, actor)

    @cached_property
    def _similar_names(self) -> Callable[[Catalog], SimilarNames]:
        return lru_cache(maxsize=1)(lambda catalog: SimilarNames({**catalog.tools, **self.tools}))

    @cached_property
    def _specs(self) -> Callable[[Catalog], Mapping[str, ToolSpec]]:
        """Every team's workers give the same order, which providers' prompt caches need."""

        def specs(catalog: Catalog) -> Mapping[str, ToolSpec]:
            own = {name: tool.spec() for name, tool in self.tools.items()}
            others = {name: tool.spec for name, tool in catalog.tools.items() if name not in own}
            return dict(sorted((own | others).items())) if others else own

        return lru_cache(maxsize=1)(specs)

    @cached_property
    def _index(self) -> Callable[[Catalog], ToolIndex]:
        return lru_cache(maxsize=1)(lambda catalog: ToolIndex(list(self._specs(catalog).values())))

    @cached_property
    def _by_any_name(self) -> Mapping[str, Tool[..., Any]]:
        return {name: tool for tool in self.tools.values() for name in (tool.name, tool.given_name)}


class RegistryBuilder:
    def __init__(self, name: str) -> None:
        self._name = name
        self._app = ""
        self._tools: dict[str, Tool[..., Any]] = {}
        self._limits: dict[str, Scoped] = {}
        self._listeners: dict[str, tuple[Hook, ...]] = {}
        self._built: Registry | None = None
        self._running_workers = 0
        self._lock = threading.RLock()

    def add_tool(self, tool: Tool[..., Any]) -> None:
        """Raises `ValueError` if the tool's name or one of its limits clashes with another tool's."""
        with self._changing(f"the tool {tool.given_name!r}"):
            if other := self._tools.get(tool.name):
                raise name_taken(tool, other)
            for limit in tool.options.counts:
                if repr(self._limits.get(limit.name, limit)) != repr(limit):
                    raise ValueError(f"another tool has a different limit named {limit.name!r}")
            self._tools[tool.name] = tool
            self._limits |= {limit.name: limit for limit in tool.options.counts}

    def add_listener(self, kind: str, function: Callable[..., Any]) -> None:
        listener = Hook(function, ("call",))
        if not listener.fits and not (listener := Hook(function, ("call", "deps"))).fits:
            raise ValueError("A listener must take one argument, the call; or two, the call and the lifespan's deps.")
        with self._changing("a listener"):
            self._listeners[kind] = (*self._listeners.get(kind, ()), listener)

    def loaded_as(self, app: str) -> None:
        self._app, self._built = app, None

    def build(self) -> Registry:
        """Returns what has been added so far."""
        with self._lock:
            if self._built is None:
                tools, listeners = MappingProxyType(dict(self._tools)), MappingProxyType(dict(self._listeners))
                self._built = Registry(self._name, tools, listeners, self._app)
            return self._built

    @contextlib.contextmanager
    def in_use(self) -> Iterator[Registry]:
        """Gives a worker its registry, and refuses additions while it runs, since it would never see them."""
        with self._lock:
            self._running_workers += 1
        try:
            yield self.build()
        finally:
            with self._lock:
                self._running_workers -= 1

    @contextlib.contextmanager
    def _changing(self, what: str) -> Iterator[None]:
        with self._lock:
            if self._running_workers:
                raise ConfigurationError(
                    f"Cannot add {what}: a worker of the fleet {self._name!r} has already started. "
                    "Define tools and listeners before the worker starts, and not in its lifespan."
                )
            self._built = None
            yield
