"""Which exceptions mean that a service could not be reached, so that a read is worth another try.

They are known by their names and codes, so that no client or driver has to be imported.
"""

import re
from collections.abc import Sequence

from toolfleet_workers.tools.signals import lineage

#: HTTP clients' connection errors do not derive from the built-in one.
_NAMES = frozenset(
    {
        "ConnectionError", "TimeoutError", "gaierror", "TransportError", "ClientConnectionError",
        "APIConnectionError", "Timeout", "URLError",
    }
)  # fmt: skip
_FULL_NAMES = frozenset(
    {"sqlalchemy.exc.DisconnectionError", "pymongo.errors.ConnectionFailure", "kombu.exceptions.OperationalError"}
    | {"toolfleet_workers.upstream.exchange.UpstreamError"}
)

_ORMS = frozenset({"django", "sqlalchemy", "peewee"})
_MYSQL_DRIVERS = frozenset({"MySQLdb", "pymysql", "mysql", "asyncmy", "mariadb"})
_OTHER_DRIVERS = frozenset({"psycopg", "psycopg2", "asyncpg", "pg8000", "pyodbc", "oracledb", "sqlite3"})
#: A connection exception; too many connections; a server that is stopping or starting; a session ended as idle.
_SQLSTATES = ("08", "53300", "57P01", "57P02", "57P03", "57P05", "25P03")
#: Too many connections; a server that is stopping; a connection that was killed, refused, lost or ended as idle.
_MYSQL_CODES = frozenset({1040, 1053, 1927, 2002, 2003, 2005, 2006, 2013, 2055, 4031})
_CLOSED = re.compile(r"connection (is |already |was )?closed|not connected|network error|create a connection", re.I)


def is_connection_error(error: BaseException, ancestors: Sequence[str]) -> bool:
    """Whether the exception means that a service could not be reached.

    `ancestors` names the exception's classes. For an isolated tool, they are the classes raised in the child process.
    """
    if any(ancestor in _FULL_NAMES or ancestor.rpartition(".")[2] in _NAMES for ancestor in ancestors):
        return True
    try:
        return _is_from_a_lost_database(error)
    except Exception:  # reading another library's exception attributes can raise anything
        return False


def _is_from_a_lost_database(error: BaseException) -> bool:
    """Whether a database error means a lost connection.

    The class is not enough: `OperationalError` also covers deadlocks and, on SQLite and MySQL, mistakes in the SQL.
    """
    packages = _packages(error)
    if packages & _ORMS and _names(error) & {"Error", "DBAPIError", "PeeweeException"}:
        if getattr(error, "connection_invalidated", False):
            return True
        cause = getattr(error, "orig", None) or error.__cause__
        if isinstance(cause, BaseException):
            if is_connection_error(cause, lineage(type(cause))):
                return True
            if _packages(cause) & (_ORMS | _MYSQL_DRIVERS | _OTHER_DRIVERS):
                return False
        # The error does not wrap one from a known driver, so only its class can be used.
        return bool(_names(error) & {"OperationalError", "InterfaceError"})
    if packages & _MYSQL_DRIVERS:
        code = getattr(error, "errno", None) or next(iter(error.args), None)
        return code in _MYSQL_CODES or ("InterfaceError" in _names(error) and code == 0)
    if "oracledb" in packages:
        return bool(error.args[0].isrecoverable or error.args[0].is_session_dead)
    if not packages & _OTHER_DRIVERS or "sqlite3" in packages:
        return False
    if state := _sqlstate(error, packages):
        return state.startswith(_SQLSTATES)
    # An error without an SQLSTATE comes from the driver itself, not from the server.
    return "OperationalError" in _names(error) or bool(_CLOSED.search(str(error)))


def _sqlstate(error: BaseException, packages: set[str]) -> str | None:
    first = next(iter(error.args), None)
    if "pyodbc" in packages:
        return str(first)
    if isinstance(first, dict):  # pg8000 passes on the server's fields
        return first.get("C")
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def _packages(error: BaseException) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(error).__mro__}


def _names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}
