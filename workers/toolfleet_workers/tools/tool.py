"""A registered tool."""

import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

from toolfleet_contracts import Actor, Effect, ToolSpec
from toolfleet_contracts.formats.property_names import PropertyNames
from toolfleet_contracts.text import digest
from toolfleet_workers.tools import functions
from toolfleet_workers.tools.dependencies import Need
from toolfleet_workers.tools.hooks import STACKING, Hook, HookName
from toolfleet_workers.tools.layers import Layer, Middleware
from toolfleet_workers.tools.options import Options
from toolfleet_workers.tools.rules import Rule
from toolfleet_workers.tools.signatures import PlainSignature
from toolfleet_workers.tools.templates import Template

P = ParamSpec("P")
R = TypeVar("R")
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Bulk:
    """The tool whose calls a bulk tool expands into, and the rule that merges them."""

    child: "Tool[..., Any]"
    merge: str


def portable(name: str) -> str:
    """A name that every provider accepts."""
    alias = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if not re.match(r"[A-Za-z_]", alias):
        alias = f"_{alias}"
    return alias if len(alias) <= 64 else f"{alias[:55]}_{digest(name)[:8]}"


class Tool(Generic[P, R]):
    """Calling it calls the plain function, with none of the fleet's checks."""

    def __init__(
        self,
        handler: Callable[P, R],
        name: str,
        description: str,
        signature: PlainSignature,
        options: Options,
        bulk: Bulk | None,
        layers: Sequence[Layer],
        needs: Sequence[Need],
    ) -> None:
        functools.update_wrapper(self, handler, updated=())
        self.handler = handler
        self.is_async = inspect.iscoroutinefunction(handler)
        self.given_name = name
        self.name = portable(name)
        self.description = description
        self.signature = signature
        self.options = options
        self.bulk = bulk
        #: From the outermost to the tool's own.
        self.layers = layers
        self.needs = needs
        #: Each of these holds roles, and an actor needs one from each.
        self.role_sets = [frozenset(roles) for layer in layers if (roles := layer.options.get("roles"))]
        self.hooks: dict[HookName, tuple[Hook, ...]] = {}
        self.middleware: tuple[Middleware, ...] = ()
        #: Gets ready for an attempt and sends nothing that could take effect, such as by connecting to a server.
        self.prepare: Callable[[], Awaitable[None]] | None = None
        #: For a tool with a `database`, its `transactional.binding.Binding`.
        self.binding: Any = None
        #: For a mounted tool: a digest that names its server, and the server's name for it.
        self.source: tuple[str, str] | None = None
        #: Whether it is in no fleet, and only takes the place of a tool whose server could not be asked.
        self.is_stand_in = False
        #: Whether it is the built-in tool that reads long results.
        self.reads_results = False
        self.secrets = frozenset(signature.secrets(options.secret))
        self.key = None if options.key is None else Template(options.key)
        self.resource = None if options.resource is None else Template(options.resource)
        #: Those of its options about people that are functions.
        self.rules = {
            name: Rule(given, name)
            for name in ("approval", "approvals_needed", "confirm")
            if callable(given := getattr(options, name))
        }
        self._check_definition()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.handler(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def authorize(self, hook: Function) -> Function:
        """`hook(ctx, args)` returns True if this actor may make this call."""
        return self._attach("authorize", hook)

    def check(self, hook: Function) -> Function:
        """`hook(ctx, args)` runs just before the handler, and raises `ToolError` to refuse the call."""
        return self._attach("check", hook)

    def preview(self, hook: Function) -> Function:
        """`hook(ctx, args)` returns what the call would do, in words, for approvers and dry runs."""
        return self._attach("preview", hook)

    def read_back(self, hook: Function) -> Function:
        """`hook(ctx, args)` looks upstream for this call's effect, and returns it, or None."""
        return self._attach("read_back", hook)

    def undo(self, hook: Function) -> Function:
        """`hook(ctx, args, output)` reverses a call that succeeded."""
        return self._attach("undo", hook)

    def poll(self, hook: Function) -> Function:
        """`hook(ctx, args, job)` returns a deferred call's output, raises `ToolError`, or raises `Deferred` again."""
        return self._attach("poll", hook)

    def cancel(self, hook: Function) -> Function:
        """`hook(ctx, args, job)` stops a deferred call's work, and returns True only if that changed nothing."""
        return self._attach("cancel", hook)

    @property
    def has_receipts(self) -> bool:
        return self.binding is not None and self.options.effect is not Effect.READ

    @property
    def origin(self) -> str:
        """Where its handler is defined, for an error message."""
        code = getattr(inspect.unwrap(getattr(self.handler, "func", self.handler)), "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(self.handler)

    def visible_to(self, actor: Actor) -> bool:
        allowed = not self.role_sets or not any(roles.isdisjoint(actor.roles) for roles in self.role_sets)
        return allowed and (self.bulk is None or self.bulk.child.visible_to(actor))

    @functools.cached_property
    def property_names(self) -> PropertyNames:
        return PropertyNames(self.signature.schema.document)

    def spec(self) -> ToolSpec:
        return ToolSpec(
            name=self.name,
            description=self.description,
            parameters=self.signature.schema.document,
            effect=self.options.effect.value,
            destructive=self.options.destructive,
            repeatable=self.options.repeatable,
            tags=sorted(self.options.tags),
        )

    def hook(self, name: HookName) -> Hook | None:
        """Returns a hook of which a tool has at most one."""
        return self.hooks[name][0] if name in self.hooks else None

    def join_layers(self) -> None:
        """Takes in its layers' hooks and middleware, now and whenever they get more."""
        for layer in self.layers:
            for name, hooks in layer.hooks.items():
                for hook in hooks:
                    self._check_hook(name, hook)
        self._refresh()
        for layer in self.layers:
            layer.users.append((self._check_hook, self._refresh))

    def _attach(self, name: HookName, hook: Function) -> Function:
        self.layers[-1].add_hook(name, Hook.named(name, hook, self.name))
        return hook

    def _refresh(self) -> None:
        hooks: dict[HookName, tuple[Hook, ...]] = {}
        for layer in self.layers:
            hooks |= {name: (*hooks.get(name, ()), *its_own) for name, its_own in layer.hooks.items()}
        self.hooks, self.middleware = hooks, tuple(each for layer in self.layers for each in layer.middleware)

    def _check_hook(self, name: HookName, hook: Hook) -> None:
        if name in self.hooks and name not in STACKING:
            raise ValueError(f"Tool {self.name!r} already has a hook for {name}; a second would replace it.")
        if name in ("read_back", "undo") and (self.bulk or self.options.effect is Effect.READ):
            raise ValueError(f"Tool {self.name!r} changes nothing itself, so it cannot have {name}.")
        if name == "read_back" and self.has_receipts:
            raise ValueError(
                f"Tool {self.name!r} has a database, so its receipts say what happened, and not read_back."
            )
        if name in ("poll", "cancel") and self.bulk:
            raise ValueError(f"Tool {self.name!r} only lists items, so it cannot be deferred. Give its child the hook.")
        if self.signature.names is not None and (missing := hook.missing_from(self.signature.names)):
            raise ValueError(
                f"The {name} hook of {self.name!r} expects {missing[0]!r}, which is not one of its arguments."
            )

    def _check_definition(self) -> None:
        if not self.given_name.strip():
            raise ValueError("it has no name")
        if not self.description.strip():
            raise ValueError("it has no description; write a docstring that says when to use it")
        generator = inspect.isgeneratorfunction(self.handler) or inspect.isasyncgenfunction(self.handler)
        if generator != bool(self.bulk):
            raise ValueError("a bulk tool is a generator, and no other tool is")
        provided = [need.name for need in self.needs]
        if type(self.signature) is PlainSignature and not functions.takes(
            self.handler, "ctx", "arguments", named=provided
        ):
            raise ValueError("the handler of a JSON Schema tool takes (ctx, arguments)")
        templates = [self.key, self.resource, *(t for limit in self.options.counts for t in limit.templates)]
        used = {name for template in templates if template for name in template.arguments}
        if isinstance(self.options.editable, frozenset) and (known := self.signature.names) is not None:
            for name in sorted(self.options.editable - known):
                raise ValueError(f"editable names {name!r}, which is not one of its arguments")
        if self.bulk and (
            self.options.editable or not set(self.options.budgets) <= set(self.bulk.child.options.budgets)
        ):
            raise ValueError("a bulk tool cannot be edited, and its items are what spend: give budgets to its child")
        if any(self.secrets.intersection(t.arguments) for budget in self.options.budgets for t in budget.templates):
            raise ValueError("a budget's per names a secret, which could be guessed from the stored count")
        if (known := self.signature.names) is not None and (unknown := used - known):
            raise ValueError(f"a template names {min(unknown)!r}, which is not one of its arguments")
        if self.key and isinstance(self.options.key, str) and not self.key.fields:
            raise ValueError(f'its key names no argument; did you mean "{{{self.options.key}}}"?')
        if self.key and (secret := self.secrets.intersection(self.key.arguments)):
            raise ValueError(
                f"its key names the secret {min(secret)!r}, which could be guessed from the stored key. Name another "
                "argument, or pass a function that returns an HMAC of the secret under a key of your own"
            )
        if self.options.cache and self.secrets:
            raise ValueError("it has secret arguments, which could be guessed from what names its cached results")
        if self.options.isolation and self.needs:
            raise ValueError("an isolated handler runs in another process, so it cannot be given dependencies")
        if self.options.isolation:
            module, name = getattr(self.handler, "__module__", ""), getattr(self.handler, "__qualname__", "<")
            if module == "__main__" or "<" in name or self.bulk or functions.is_partial(self.handler):
                raise ValueError("an isolated handler is a plain top-level function in an importable module")
