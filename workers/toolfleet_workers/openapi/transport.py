"""A mount's default transport: kept connections, and the proxy that the environment names."""

import ipaddress
import urllib.request
from collections.abc import AsyncIterator, Callable
from functools import partial

import httpx

#: A write on a connection that the server is just closing would be unknown, so an idle one is dropped sooner than
#: servers drop it.
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=1)


class PooledTransport(httpx.AsyncBaseTransport):
    """Lends each request a transport of one connection. The fleet's own limits bound their number.

    The work of one httpx pool grows with the square of its connections, and it closes idle ones while others are busy.
    """

    def __init__(self, url: httpx.URL) -> None:
        self._new = partial(
            httpx.AsyncHTTPTransport, httpx.create_ssl_context(), limits=_ONE_CONNECTION, proxy=proxy_for(url)
        )
        self._idle = [self._new()]  # which refuses a bad proxy before any request is made

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        transport = self._idle.pop() if self._idle else self._new()
        response = await transport.handle_async_request(request)  # if this raises, it has closed its connection
        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = _Lent(response.stream, partial(self._idle.append, transport))
        return response

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()


class _Lent(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream, give_back: Callable[[], None]) -> None:
        self._stream, self._give_back = stream, give_back

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        await self._stream.aclose()
        self._give_back()


def proxy_for(url: httpx.URL) -> str | None:
    """The proxy that the environment names for a URL. No proxy can reach this machine's own loopback."""
    try:
        is_local = ipaddress.ip_address(url.host).is_loopback
    except ValueError:
        is_local = url.host == "localhost"
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or is_local or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
