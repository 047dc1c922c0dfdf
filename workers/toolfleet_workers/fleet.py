"""`Fleet`: the decorators with which an application defines its tools."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, Unpack, overload

from pydantic import PydanticUserError, ValidationError

from toolfleet_contracts import CallView
from toolfleet_contracts.text import slug
from toolfleet_workers.lifecycle import notices
from toolfleet_workers.observer import Observer
from toolfleet_workers.observing.background import check_observer
from toolfleet_workers.settings import Settings, TestSettings
from toolfleet_workers.tools import functions
from toolfleet_workers.tools.options import Options, ToolOptions
from toolfleet_workers.tools.registry import Registry, RegistryBuilder
from toolfleet_workers.tools.signatures import FunctionSignature, PlainSignature, batch_signature
from toolfleet_workers.tools.tool import Bulk, Tool
from toolfleet_workers.transactional.binding import bind

if TYPE_CHECKING:
    from toolfleet_workers.hosting.embedded import Embedded

P = ParamSpec("P")
R = TypeVar("R")
Listener = TypeVar("Listener", bound=Callable[[CallView], Any])

_FROM_LIFESPAN: Any = object()


class Fleet:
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
        self.name = slug(name, "fleet")
        self.lifespan = lifespan
        self.observers = tuple(map(check_observer, observers))
        self.builder = RegistryBuilder(self.name)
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
            with _explained(name or functions.name_of(handler)):
                if self.tools.get(getattr(child, "name", "")) is not child or child.bulk:
                    raise ValueError("its child must be an ordinary tool of this fleet")
                if merge not in ("collect", "fail_fast"):
                    raise ValueError("its items merge by collect or fail_fast")
                if options.keys() & {"effect", "batch", "isolation", "database"}:
                    raise ValueError("effect, batch, isolation and database are its child's to set")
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

        def add_tool(
            name: str, signature: PlainSignature, handler: Any, description: str, **given: Unpack[ToolOptions]
        ) -> Tool[..., Any]:
            return self._register(handler, name, description or "", lambda: signature, given)

        return mount(add_tool, server, prefix, only, tools or {}, trust_errors, options)

    def on_approval_requested(self, listener: Listener) -> Listener:
        """`listener(call)` hears, at least once, of each call that starts to wait for approval."""
        self.builder.add_listener(notices.APPROVAL, listener)
        return listener

    def on_settled(self, listener: Listener) -> Listener:
        """`listener(call)` hears, at least once, of each call that ends, becomes unknown or is undone."""
        self.builder.add_listener(notices.SETTLED, listener)
        return listener

    def embedded(self, ledger: str | Path | None = None, **settings: Any) -> "Embedded":
        """A worker inside this process, for `with` (a `Client`) or `async with` (an `AsyncClient`).

        Its ledger is the SQLite file `ledger`; else `database_url`; else `.toolfleet/<name>.db`.
        """
        from toolfleet_workers.hosting.embedded import Embedded

        return Embedded(self.builder, self.settings(**settings), self.lifespan, self.observers, ledger)

    def testing(self, deps: Any = _FROM_LIFESPAN, **settings: Any) -> "Embedded":
        """`embedded` for tests: a temporary ledger, no environment, and tools' exceptions in their results.

        With `deps`, the fleet's `lifespan` does not run.
        """
        from toolfleet_workers.hosting.embedded import Embedded

        # The fleet's own servers may be named in its code, and a test must never reach them.
        own = {name: value for name, value in self._given_settings.items() if not name.endswith(("_url", "_dsn"))}
        lifespan = self.lifespan if deps is _FROM_LIFESPAN else lambda: nullcontext(deps)
        return Embedded(self.builder, TestSettings.load(**own | settings), lifespan, self.observers, testing=True)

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
        with _explained(name):
            options = Options.model_validate(given)
            binding = None
            if options.database is not None:
                if plain and not isinstance(options.database, str):
                    raise ValueError("only a typed function can be given a SQLAlchemy transaction")
                binding = bind(options.database, handler)
            if plain:
                signature = plain()
            elif options.batch:
                signature = batch_signature(handler)
            else:
                signature = FunctionSignature(handler, binding.parameter if binding else None)
            if description is None:
                description = functions.description_of(handler)
            tool = Tool(handler, name, description, signature, options, bulk)
            tool.binding = binding
            self.builder.add_tool(tool)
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
