"""The server's address and the token, and the rules for where that token may be sent."""

import ipaddress
import re
import ssl

import httpx
from pydantic import SecretStr

from toolfleet_contracts import ConfigurationError
from toolfleet_contracts.http_messages import HEARTBEAT_SECONDS, MEDIA_TYPE, PATH
from toolfleet_contracts.text import slug

_TIMEOUT = httpx.Timeout(3 * HEARTBEAT_SECONDS, connect=5.0, pool=None)
#: A request never waits for a connection. An idle one is dropped before uvicorn does so, at 5 seconds.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=4.0)


class Endpoint:
    """No error quotes the URL as it was given, or the token: either may hold a secret."""

    def __init__(self, fleet: str, url: str | None, token: SecretStr | None, allow_http: bool) -> None:
        self.fleet = slug(fleet, "fleet")
        base = _parse(url)
        self._is_tls = base.scheme == "https"
        self.location = str(base).rstrip("/")
        self.url = self.location + PATH
        if not (self._is_tls or allow_http or _is_loopback(base.host)):
            raise ConfigurationError(
                f"The token would travel to {self.location} in clear. Use https://. If something else encrypts that "
                "network, such as a service mesh, pass allow_http=True or set TOOLFLEET_ALLOW_HTTP=true."
            )
        self._token = token.get_secret_value().strip() if token else ""
        if not re.fullmatch("[!-~]+", self._token):
            raise ConfigurationError(
                "With a URL, set TOOLFLEET_TOKEN, or token=, to what `toolfleet tokens create` printed."
            )

    def connect(self) -> httpx.AsyncClient:
        """A new pool of connections. Without TLS it ignores HTTP_PROXY, since a proxy could read the token."""
        headers = {"Content-Type": "application/json", "Accept": MEDIA_TYPE, "Accept-Encoding": "identity"}
        try:
            return httpx.AsyncClient(
                headers=headers | {"Authorization": f"Bearer {self._token}"},
                follow_redirects=False,
                trust_env=self._is_tls,
                verify=self._is_tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),  # loading certificates is slow
                timeout=_TIMEOUT,
                limits=_LIMITS,
            )
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            raise ConfigurationError(
                f"Cannot set up HTTPS ({type(error).__name__}). Check SSL_CERT_FILE, HTTPS_PROXY and ALL_PROXY."
            ) from None


def _parse(url: str | None) -> httpx.URL:
    try:
        base = httpx.URL((url or "").strip())
        has_address = base.scheme in ("http", "https") and base.host and 0 < (base.port or 1) < 65536
    except (httpx.InvalidURL, ValueError):
        has_address = False
    if not has_address or base.userinfo or "?" in str(base) or "#" in str(base):
        raise ConfigurationError(
            "Set TOOLFLEET_URL, or url=, to the address of `toolfleet serve`, such as https://tools.example.com, "
            "with no user and no query. A broker's URL goes in TOOLFLEET_BROKER_URL, or broker_url=."
        )
    return base


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
