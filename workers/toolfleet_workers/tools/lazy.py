"""Finishing what a handler or a hook returned unfinished, such as a `map` or a coroutine.

That work is still the tool's own: it belongs on its thread and under its timeout, and its exceptions are the tool's.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Iterator
from typing import Any


def unrolled(value: Any) -> Any:
    """With a list in place of an iterator: the value itself, or a member of it."""
    if type(value) is dict and any(map(is_iterator, value.values())):
        return {name: _listed(item) for name, item in value.items()}
    if type(value) in (list, tuple) and any(map(is_iterator, value)):
        return list(map(_listed, value))
    return _listed(value)


async def awaited(value: Any) -> Any:
    if inspect.isawaitable(value):
        value = await value
    # Not any awaitable: a client or a pool, awaited, gives itself.
    while inspect.iscoroutine(value) or asyncio.isfuture(value):
        value = await value
    return [item async for item in value] if isinstance(value, AsyncIterator) else unrolled(value)


def is_iterator(value: object) -> bool:
    return hasattr(value, "__next__") and isinstance(value, Iterator)


def _listed(value: Any) -> Any:
    return list(value) if is_iterator(value) else value
