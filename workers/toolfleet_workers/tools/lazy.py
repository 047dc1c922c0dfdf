"""Evaluates the lazy values that a handler or a hook may return, such as a `map` or a coroutine.

Evaluating one runs the tool's code, so it must happen on the tool's thread and under its timeout, and any exception
counts as the tool's.
"""

import asyncio
import contextlib
import inspect
import io
from collections.abc import AsyncIterator, Iterator, Sized
from types import CoroutineType
from typing import Any

_PLAIN = frozenset({str, int, float, bool, type(None), dict, list})
_COMPLETE = (_PLAIN - {dict, list}) | {CoroutineType}


def unrolled(value: Any) -> Any:
    """Return the value with iterators turned into lists, at the top level and one level down."""
    if type(value) in _COMPLETE:
        return value
    if type(value) is dict and any(map(_is_lazy, value.values())):
        return {name: _listed(item) for name, item in value.items()}
    if type(value) in (list, tuple) and any(map(_is_lazy, value)):
        return list(map(_listed, value))
    return _listed(value)


async def awaited(value: Any) -> Any:
    """Await the value until it is a plain result, and turn its iterators into lists."""
    if inspect.isawaitable(value):
        value = await value
    if type(value) in _PLAIN:
        return unrolled(value)
    # Only coroutines and futures are awaited again. Awaiting a client or a pool returns itself, which would loop.
    while inspect.iscoroutine(value) or asyncio.isfuture(value):
        value = await value
    return [item async for item in value] if isinstance(value, AsyncIterator) else unrolled(value)


def is_iterator(value: object) -> bool:
    return hasattr(value, "__next__") and isinstance(value, Iterator)


def _is_lazy(value: object) -> bool:
    return type(value) not in _PLAIN and (is_iterator(value) or _is_query(value))


def _is_query(value: object) -> bool:
    """Whether it is like a Django QuerySet, which fetches its rows when it is measured and then keeps them."""
    return hasattr(type(value), "__aiter__") and isinstance(value, Sized)


def _listed(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, io.BytesIO | io.StringIO):  # as an iterator, one that was just written has nothing left
        return value.getvalue()
    if _is_query(value):
        with contextlib.suppress(Exception):  # the handler has returned, so this costs only the output
            len(value)
    return list(value) if is_iterator(value) else value
