"""Choosing between the broker and a server, from a client's keyword arguments and the environment."""

from importlib.util import find_spec
from typing import Any

from pydantic import Field, SecretStr

from toolfleet_contracts import ConfigurationError
from toolfleet_producers.broker import Broker
from toolfleet_producers.broker_transport import BrokerTransport
from toolfleet_producers.channel import Transport
from toolfleet_producers.settings import ClientSettings


class ConnectionSettings(ClientSettings):
    #: The address of `toolfleet serve`, and a token for it.
    url: str | None = Field(default=None, repr=False)
    token: SecretStr | None = None
    #: Send the token over plain HTTP to a host other than this one.
    allow_http: bool = False


def hide_token(given: dict[str, Any]) -> dict[str, Any]:
    """Changes the keyword arguments in place, since Sentry reports the variables of an exception's frames."""
    if isinstance(token := given.get("token"), str):
        given["token"] = SecretStr(token)
    return given


def transport_for(fleet: str, given: dict[str, Any]) -> tuple[Transport, ClientSettings]:
    """A keyword argument decides the way. Where only the environment names both ways, it is the broker."""
    asks_for_server = any(given.get(name) is not None for name in ("url", "token"))
    if asks_for_server and given.get("broker_url"):
        raise ConfigurationError("Give either broker_url=, or url= and token=, and not both.")
    settings = ConnectionSettings.load(**given)
    if asks_for_server or (settings.url and not settings.broker_url):
        return _over_http(fleet, settings), settings
    if not settings.broker_url:
        raise ConfigurationError(
            "Say where the fleet is: set TOOLFLEET_BROKER_URL, or broker_url=, to its Redis or RabbitMQ, or "
            "TOOLFLEET_URL and TOOLFLEET_TOKEN for `toolfleet serve`. To run with no servers, use fleet.embedded()."
        )
    return BrokerTransport(Broker.shared(fleet, settings.broker_url, settings.keyring)), settings


def _over_http(fleet: str, settings: ConnectionSettings) -> Transport:
    if not find_spec("httpx"):
        raise ConfigurationError('A URL needs an extra. In your clone of toolfleet, run: pip install ".[http]"')
    from toolfleet_producers.http.endpoint import Endpoint
    from toolfleet_producers.http.transport import HttpTransport

    return HttpTransport(Endpoint(fleet, settings.url, settings.token, settings.allow_http))
