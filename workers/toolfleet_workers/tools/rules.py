"""The application's small functions about a call, such as an approval's predicate or a cost."""

import contextlib
import inspect
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from toolfleet_contracts import Code
from toolfleet_contracts.codes import Refused

_LARGEST_COST = Decimal("1e30")


class Rule:
    """A function of `(args)` or `(ctx, args)`. `what` names it in an error."""

    def __init__(self, function: Callable[..., Any], what: str) -> None:
        self.function = function
        self._takes_context = takes_context(function, what)
        self.is_async = inspect.iscoroutinefunction(function)

    def given(self, ctx: object, args: object) -> tuple[object, ...]:
        """Returns what to call the function with."""
        return (ctx, args) if self._takes_context else (args,)

    def __repr__(self) -> str:
        return str(getattr(self.function, "__qualname__", type(self.function).__name__))


def takes_context(function: Callable[..., object], what: str) -> bool:
    if callable(function):
        try:
            signature = inspect.signature(function)
        except ValueError:  # built in, such as `str` or an `attrgetter`
            return False
        for shape in (["args"], ["ctx", "args"]):
            with contextlib.suppress(TypeError):
                signature.bind(*shape)
                return len(shape) == 2
    raise ValueError(f"{what} takes (args) or (ctx, args)")


def as_cost(value: object, name: str) -> Decimal:
    """Checks what a cost function has returned. A float counts as the decimal that it prints as."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise TypeError(f"The cost under {name!r} is a {type(value).__name__}, and not a number.")
    cost = Decimal(repr(float(value))) if isinstance(value, float) else Decimal(value)
    if not (cost.is_finite() and 0 <= cost < _LARGEST_COST):
        raise Refused(
            Code.INVALID_ARGUMENTS, f"These arguments give a cost under {name!r} that is negative or endless."
        )
    return cost
