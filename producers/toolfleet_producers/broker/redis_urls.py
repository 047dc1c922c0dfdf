"""Reading a Redis URL. The broker and the rate store both read theirs here, so they accept the same spellings."""

import math
import pkgutil
import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import SplitResult, unquote, urlsplit

from toolfleet_contracts import ConfigurationError

#: Each scheme, with its default port.
_PORTS = {"redis": 6379, "rediss": 6379, "sentinel": 26379, "sentinels": 26379}


def _flag(text: str) -> bool:
    return {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}[text.lower()]


def _count(text: str) -> int:
    if not text.isdigit():
        raise ValueError
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def _verify_mode(text: str) -> ssl.VerifyMode:
    """Celery writes `CERT_REQUIRED` where redis-py writes `required`."""
    return ssl.VerifyMode[f"CERT_{text.upper().removeprefix('CERT_')}"]


_SENTINEL_OPTIONS = ("master_name", "sentinel_username", "sentinel_password")
#: How each option's value is read. All but Sentinel's are arguments of redis-py's connections.
_OPTIONS: dict[str, Callable[[str], Any]] = {
    "db": _count,
    "protocol": {"2": 2, "3": 3}.__getitem__,
    **dict.fromkeys(("username", "password", "client_name", *_SENTINEL_OPTIONS), str),
    "credential_provider": lambda name: pkgutil.resolve_name(name)(),
    **dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _seconds),
    **dict.fromkeys(("socket_keepalive", "retry_on_timeout", "ssl_check_hostname"), _flag),
    **dict.fromkeys(("health_check_interval", "max_connections", "ssl_min_version"), _count),
    "ssl_cert_reqs": _verify_mode,
    **dict.fromkeys(("ssl_ca_certs", "ssl_ca_path", "ssl_ca_data", "ssl_certfile", "ssl_keyfile"), str),
    **dict.fromkeys(("ssl_password", "ssl_ciphers"), str),
}


def is_redis_url(url: str | None) -> bool:
    return (url or "").partition("://")[0] in _PORTS


class _Invalid(Exception):
    """The argument says what is wrong, and quotes nothing from the URL."""


@dataclass(frozen=True, slots=True)
class RedisUrl:
    """One Redis server, or the Sentinels that know where it is."""

    #: The URL without credentials or options, for messages.
    location: str
    addresses: tuple[tuple[str, int], ...]
    tls: bool
    #: The name under which the Sentinels know the primary, or None if `addresses` holds the server itself.
    master_name: str | None
    options: Mapping[str, Any] = field(repr=False)
    sentinel_login: Mapping[str, str] = field(repr=False)

    @classmethod
    def parse(cls, url: str, setting: str) -> Self:
        """Raises a ConfigurationError that names `setting`, the variable that the URL came from."""
        try:
            return cls._from_parts([urlsplit(part) for part in re.split(r";(?=\w+://)", url.strip().rstrip(";"))])
        except _Invalid as error:
            fault = str(error)
        except ValueError:
            fault = "Percent-encode its password, and check its port."
        raise ConfigurationError(f"{setting} is not a valid URL. {fault}")

    @classmethod
    def _from_parts(cls, parts: list[SplitResult]) -> Self:
        scheme = parts[0].scheme
        sentinel = scheme.startswith("sentinel")
        if scheme not in _PORTS or any(part.scheme != scheme for part in parts):
            raise _Invalid(
                "Start it, and each of its parts alike, with redis://, rediss://, sentinel:// or sentinels://."
            )
        if len(parts) > 1 and not sentinel:
            raise _Invalid("Only sentinel:// and sentinels:// take several hosts.")
        addresses = tuple((part.hostname or "localhost", part.port or _PORTS[scheme]) for part in parts)
        options: dict[str, Any] = {}
        for name, text in dict.fromkeys(pair for part in parts for pair in _options_of(part).items()):
            if name in options:
                raise _Invalid(f"Its parts disagree about {name}.")
            options[name] = _value(name, text)
        if not sentinel and options.keys() & _SENTINEL_OPTIONS:
            raise _Invalid(f"Only sentinel:// and sentinels:// take {', '.join(_SENTINEL_OPTIONS)}.")
        if "credential_provider" in options:
            options = {name: value for name, value in options.items() if name not in ("username", "password")}
        return cls(
            location=";".join(f"{scheme}://{part.netloc.rpartition('@')[2]}{part.path}" for part in parts),
            addresses=addresses,
            # As in Celery, an option about TLS turns it on.
            tls=scheme in ("rediss", "sentinels") or any(name.startswith("ssl_") for name in options),
            master_name=options.get("master_name", "mymaster") if sentinel else None,
            options={name: value for name, value in options.items() if name not in _SENTINEL_OPTIONS},
            sentinel_login={
                key: options[name] for key in ("username", "password") if (name := f"sentinel_{key}") in options
            },
        )


def _options_of(part: SplitResult) -> dict[str, str]:
    if "@" in part.path + part.query or part.fragment:  # a password has spilled over, and would be shown
        raise _Invalid("Percent-encode its password.")
    given = {"username": part.username, "password": part.password, "db": part.path.strip("/")}
    given |= {name: text for name, _, text in (pair.partition("=") for pair in part.query.split("&") if pair)}
    if given.keys() - _OPTIONS.keys():
        raise _Invalid(f"It has an option that is not one of: {', '.join(sorted(_OPTIONS))}.")
    return {name: unquote(text) for name, text in given.items() if text}


def _value(name: str, text: str) -> Any:
    try:
        return _OPTIONS[name](text)
    except (ValueError, KeyError, ImportError, AttributeError):
        raise _Invalid(f"Its {name} has a value that cannot be used.") from None
