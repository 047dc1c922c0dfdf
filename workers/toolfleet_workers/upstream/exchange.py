"""Sending one request: within the attempt's time, within its origin, and never twice unless the upstream says so."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, unquote_plus

import httpx

from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signals import Retry
from toolfleet_workers.upstream.answers import Answer, BodyReader, Unread
from toolfleet_workers.upstream.credentials import secrets_of

log = logging.getLogger("toolfleet")

MAX_RESPONSE_BYTES = 8 * 1024 * 1024
_MAX_ERROR_BYTES = 256 * 1024
_MAX_REDIRECTS = 5
_LONGEST_CONNECT = 10.0
#: After these, no byte of the request has left. A `ProxyError` is a proxy's refusal to open a tunnel.
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError, httpx.UnsupportedProtocol)


class UpstreamError(Exception):
    """The request may have taken effect. A read or an idempotent call is retried, and a write is unknown.

    It is no `ConnectionError`, so that a tool's `retry_on=ConnectionError` does not repeat a write.
    """


class NoAnswer(UpstreamError):
    """The connection broke, or timed out, after the request had begun."""


@dataclass(repr=False)
class Exchange:
    ctx: Context
    request: httpx.Request
    #: Whether the request may change something upstream.
    changes: bool
    max_bytes: int = MAX_RESPONSE_BYTES
    #: Whether the request carries an idempotency key.
    has_key: bool = False
    #: The redirects that the API documents as its success.
    successes: Collection[int] = ()
    #: Credentials to mask, besides those that are known by their names.
    credentials: Collection[str] = ()
    #: The credentials that belong in the query of every request.
    query: Mapping[str, str] = field(default_factory=dict)
    _redirects: int = 0

    def run(self, send: Callable[[httpx.Request], httpx.Response]) -> Answer:
        while True:
            with self._sending():
                response = send(self.request)
            with contextlib.closing(response):
                if self._follow(response):
                    continue
                reader, until = self._reader(response), time.monotonic() + self._seconds_for_body(response)
                with _noting_breaks(reader):
                    for chunk in [response.content] if response.is_stream_consumed else response.iter_raw():
                        if not reader.take(chunk):
                            break
                        if time.monotonic() > until:
                            raise TimeoutError
                return self._answer(response, reader)

    async def arun(self, send: Callable[[httpx.Request], Awaitable[httpx.Response]]) -> Answer:
        while True:
            with self._sending():
                response = await send(self.request)
            async with contextlib.aclosing(response):
                if self._follow(response):
                    continue
                reader, seconds = self._reader(response), self._seconds_for_body(response)
                with _noting_breaks(reader):
                    async with asyncio.timeout(None if seconds == math.inf else seconds):
                        await _read(response, reader)
                return self._answer(response, reader)

    def location(self, response: httpx.Response, header: str = "location") -> httpx.URL | None:
        """Where a header points, without the query's credentials. None if it is missing or leaves the origin."""
        try:
            url = self.request.url.join(response.headers[header]).copy_with(fragment=None)
        except (KeyError, ValueError, httpx.InvalidURL):
            return None
        return _with_query(url, self.query, add=False) if same_origin(url, self.request.url) else None

    @contextlib.contextmanager
    def _sending(self) -> Iterator[None]:
        request, left = self.request, self.ctx.time_left
        if not left:  # the call has been reported as timed out, and its handler runs on
            raise Retry
        request.url = _with_query(request.url, self.query, add=True)
        request.headers["accept-encoding"] = "gzip"
        # The waits for the pool, TCP and TLS must end within the attempt, or a dead host would leave a write unknown.
        most = dict.fromkeys(("pool", "connect"), min(left / 4, _LONGEST_CONNECT)) | {"read": left, "write": left}
        given = request.extensions.get("timeout", {})
        seconds = {phase: min(given.get(phase) or math.inf, limit) for phase, limit in most.items()}
        request.extensions["timeout"] = {phase: None if s == math.inf else s for phase, s in seconds.items()}
        # The causes are dropped, since their text can quote a header or a URL.
        try:
            yield
        except _NEVER_SENT as error:
            why = "its certificate is not trusted" if "CERTIFICATE_VERIFY" in str(error) else type(error).__name__
            log.warning("Cannot reach the upstream %s: %s", request.url.host, why)
            raise Retry from None
        except (httpx.RequestError, httpx.InvalidURL) as error:
            raise NoAnswer(type(error).__name__) from None

    def _follow(self, response: httpx.Response) -> bool:
        """Points the request at a redirect's target, if it is safe to send it there."""
        status, request = response.status_code, self.request
        if not response.has_redirect_location or self._redirects == _MAX_REDIRECTS:
            return False
        if (target := self.location(response)) is None or not isinstance(request.stream, httpx.ByteStream):
            return False
        # Frameworks also send 307 after the work is done, so only the one that mends a final slash is believed.
        old, new = _segments(request.url), _segments(target)
        mends_slash = new == [*old, ""] or old == [*new, ""]
        repeats = status == 308 or (status == 307 and (mends_slash or not self.changes))
        if not repeats and (self.changes or request.method not in ("GET", "HEAD")):
            return False
        request.url = target
        self._redirects += 1
        return True

    def _reader(self, response: httpx.Response) -> BodyReader:
        return BodyReader(response, self.max_bytes if response.is_success else _MAX_ERROR_BYTES)

    def _seconds_for_body(self, response: httpx.Response) -> float:
        """The status says what has happened, so a slow body must not hold it back until the attempt times out."""
        return min(self.ctx.time_left * 0.9, math.inf if response.is_success else 5)

    def _answer(self, response: httpx.Response, reader: BodyReader) -> Answer:
        body = b"" if reader.unread else bytes(reader.data)
        return Answer(response, body, reader.unread, secrets_of(response.request, self.credentials))


def same_origin(url: httpx.URL, other: httpx.URL) -> bool:
    return (url.scheme, url.host, url.port) == (other.scheme, other.host, other.port) and url.userinfo in (
        b"",
        other.userinfo,
    )


def _segments(url: httpx.URL) -> list[str]:
    """An escaped slash is part of a value, and so stays in its segment."""
    return [unquote(each) for each in url.raw_path.decode().partition("?")[0].split("/")]


def _with_query(url: httpx.URL, values: Mapping[str, str], add: bool) -> httpx.URL:
    """Removes these names from the query, and may add them anew. The rest keeps its spelling, which may be signed."""
    if not values:
        return url
    pairs = [pair for pair in url.query.decode().split("&") if pair and unquote_plus(pair.split("=")[0]) not in values]
    pairs += [f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in values.items() if add]
    return url.copy_with(query="&".join(pairs).encode() or None)


async def _read(response: httpx.Response, reader: BodyReader) -> None:
    if response.is_stream_consumed:
        reader.take(response.content)
        return
    async for chunk in response.aiter_raw():
        if not reader.take(chunk):
            return


@contextlib.contextmanager
def _noting_breaks(reader: BodyReader) -> Iterator[None]:
    try:
        yield
        reader.finish()
    except (httpx.RequestError, TimeoutError):
        reader.unread = Unread.BROKEN
