"""Reading the ledger's URL."""

import contextlib
import re
from pathlib import Path

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL, exc, make_url

from toolfleet_contracts import ConfigurationError

#: libpq's form for a primary and its standbys, `postgresql://user@host:port,host:port/db`, which SQLAlchemy lacks.
_SEVERAL_HOSTS = re.compile(r"(postgres[\w+]*://(?:[^/@]*@)?)([^/?@]*,[^/?@]*)([/?][^@]*)?")


def sqlite_url(path: str | Path) -> URL:
    return URL.create("sqlite", database=str(path))


def parse(given: str | URL | None) -> URL:
    with contextlib.suppress(exc.ArgumentError, ValueError, psycopg.ProgrammingError):
        url = _make_url(given or "")
        if "@" in (url.host or "") + (url.database or "") and url.get_backend_name() != "sqlite":
            raise ConfigurationError("TOOLFLEET_DATABASE_URL is not a valid URL. Percent-encode its password.")
        if url.get_backend_name() in ("postgresql", "postgres"):
            if "," in _hosts(url):  # a standby cannot take the ledger's writes
                url = url.set(query={"target_session_attrs": "read-write", **url.query})
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
            return sqlite_url(Path(url.database or "").resolve())
    raise ConfigurationError(
        "This needs a ledger: set TOOLFLEET_DATABASE_URL, or database_url=, to postgresql://user:password@host/db "
        "or sqlite:///path/to/file.db."
    )


def location(url: URL) -> str:
    """Returns the URL without credentials or options, for messages."""
    if url.get_backend_name() == "sqlite":
        return str(url.database)
    return f"postgresql://{_hosts(url)}/{url.database or ''}"


def _make_url(given: str | URL) -> URL:
    if not (isinstance(given, str) and (match := _SEVERAL_HOSTS.fullmatch(given))):
        return make_url(given)
    start, hosts, rest = match.groups("")
    servers = conninfo_to_dict(f"postgresql://{hosts}")
    return make_url(start + (rest or "/")).update_query_dict({name: str(value) for name, value in servers.items()})


def _hosts(url: URL) -> str:
    query = url.normalized_query
    hosts = ",".join(query.get("host", [url.host or ""])).split(",")
    ports = ",".join(query.get("port", [str(url.port or "")])).split(",")
    ports *= len(hosts) if len(ports) == 1 else 1
    return ",".join(f"{host}:{port}" if port else host for host, port in zip(hosts, ports, strict=False))
