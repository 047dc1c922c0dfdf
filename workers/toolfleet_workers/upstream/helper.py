"""`send` and `poll`, for tools that make their own requests with an httpx client."""

import contextlib
import weakref
from collections.abc import Callable, Coroutine, Iterator, Mapping
from functools import partial
from typing import Any, overload

import httpx

from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Retry, ToolError
from toolfleet_workers.upstream.answers import Answer
from toolfleet_workers.upstream.credentials import is_credential
from toolfleet_workers.upstream.exchange import MAX_RESPONSE_BYTES, Exchange, UpstreamError
from toolfleet_workers.upstream.outcomes import outcome
from toolfleet_workers.upstream.polling import polled

_HTTPX_DEFAULT_TIMEOUT = httpx.Timeout(5.0)
#: For each running attempt, its requests that have changed something, or still may.
_changing: weakref.WeakKeyDictionary[object, set[object]] = weakref.WeakKeyDictionary()


class PartlyDone(UpstreamError):
    """This request changed nothing, but another of the same attempt may have."""


@overload
def send(
    ctx: Context[Any],
    client: httpx.AsyncClient,
    method: str,
    url: httpx.URL | str,
    *,
    changes: bool | None = None,
    max_response_bytes: int = MAX_RESPONSE_BYTES,
    **request: Any,
) -> Coroutine[Any, Any, Any]: ...
@overload
def send(
    ctx: Context[Any],
    client: httpx.Client,
    method: str,
    url: httpx.URL | str,
    *,
    changes: bool | None = None,
    max_response_bytes: int = MAX_RESPONSE_BYTES,
    **request: Any,
) -> Any: ...
def send(
    ctx: Context[Any],
    client: httpx.Client | httpx.AsyncClient,
    method: str,
    url: httpx.URL | str,
    *,
    changes: bool | None = None,
    max_response_bytes: int = MAX_RESPONSE_BYTES,
    **request: Any,
) -> Any:
    """Send a request, and return the response's body as data. Await it if the client is async.

    Any answer but a success raises what it proves: `Retry`, `ToolError`, `Deferred` or `UpstreamError`.

    changes: whether the request may change something. By default all but GET and HEAD may.
    request: what `client.build_request` takes, such as `json`, `params` and `headers`.
    """
    built = _build(client, method, url, request)
    changes = built.method not in ("GET", "HEAD") if changes is None else changes
    has_key = bool(ctx.idempotency_key) and any(ctx.idempotency_key in value for value in built.headers.values())
    query = {name: value for name, value in built.url.params.items() if is_credential(name, "query")}
    return _run(client, Exchange(ctx, built, changes, max_response_bytes, has_key, query=query), outcome)


@overload
def poll(
    ctx: Context[Any], client: httpx.AsyncClient, job: Mapping[str, Any], **request: Any
) -> Coroutine[Any, Any, Any]: ...
@overload
def poll(ctx: Context[Any], client: httpx.Client, job: Mapping[str, Any], **request: Any) -> Any: ...
def poll(ctx: Context[Any], client: httpx.Client | httpx.AsyncClient, job: Mapping[str, Any], **request: Any) -> Any:
    """Ask about work that `send` has deferred. A `poll` hook returns what this does, awaited if it is async."""
    max_bytes = request.pop("max_response_bytes", MAX_RESPONSE_BYTES)
    # Passed as `params`, a query would replace the job's own.
    query = dict(client.params.merge(request.pop("params", None)))
    built = _build(client, "GET", job["url"], request)
    built.url = httpx.URL(job["url"])
    return _run(client, Exchange(ctx, built, False, max_bytes, query=query), partial(polled, job=job))


def _build(
    client: httpx.Client | httpx.AsyncClient, method: str, url: httpx.URL | str, request: dict[str, Any]
) -> httpx.Request:
    if not isinstance(client, httpx.Client | httpx.AsyncClient):
        raise TypeError(f"The client must be an httpx.Client or an httpx.AsyncClient, not a {type(client).__name__}.")
    if client.timeout == _HTTPX_DEFAULT_TIMEOUT:  # which would leave a write unknown long before the tool's timeout
        request.setdefault("timeout", None)
    return client.build_request(method, url, **request)


def _run(
    client: httpx.Client | httpx.AsyncClient, exchange: Exchange, conclude: Callable[[Exchange, Answer], Any]
) -> Any:
    if isinstance(client, httpx.Client):
        with _beside_others(exchange):
            return conclude(exchange, exchange.run(partial(client.send, stream=True, follow_redirects=False)))

    async def run() -> Any:
        with _beside_others(exchange):
            return conclude(exchange, await exchange.arun(partial(client.send, stream=True, follow_redirects=False)))

    return run()


@contextlib.contextmanager
def _beside_others(exchange: Exchange) -> Iterator[None]:
    """`Retry` and `ToolError` say that the whole attempt changed nothing, which one request among several cannot."""
    host, this = exchange.ctx.host, object()
    changing = set() if host is None else _changing.setdefault(host, set())
    if exchange.changes:
        changing.add(this)
    try:
        yield
    except (Retry, ToolError) as refusal:
        changing.discard(this)
        if changing:
            raise PartlyDone(refusal.code if isinstance(refusal, ToolError) else "Retry") from refusal
        raise
