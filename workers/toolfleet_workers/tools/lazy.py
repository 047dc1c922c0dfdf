"""Evaluates the lazy values that a handler or a hook may return, such as a `map` or a coroutine.

Evaluating one runs the tool's code, so it must happen on the tool's thread and under its timeout, and any exception
counts as the tool's.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Iterator
from typing import Any


def unrolled(value: Any) -> Any:
    """Return the value with iterators turned into lists, at the top level and one level down."""
    if type(value) is dict and any(map(is_iterator, value.values())):
        return {name: _listed(item) for name, item in value.items()}
    if type(value) in (list, tuple) and any(map(is_iterator, value)):
        return list(map(_listed, value))
    return _listed(value)


async def awaited(value: Any) -> Any:
    """Await the value until it is a plain result, and turn its iterators into lists."""
    if inspect.isawaitable(value):
        value = await value
    # Only coroutines and futures are awaited again. Awaiting a client or a pool returns itself, which would loop.
    while inspect.iscoroutine(value) or asyncio.isfuture(value):
        value = await value
    return [item async for item in value] if isinstance(value, AsyncIterator) else unrolled(value)


def is_iterator(value: object) -> bool:
    return hasattr(value, "__next__") and isinstance(value, Iterator)


def _listed(value: Any) -> Any:
    return list(value) if is_iterator(value) else value
