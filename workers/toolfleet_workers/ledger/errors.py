"""What a driver's error means for the ledger's users."""

import sqlite3

import psycopg

from toolfleet_contracts import ConfigurationError

# The classes of PostgreSQL error that may pass: connection, rollback,
# resources, locks, shutdown, a read-only or timed-out transaction, a forgotten statement.
_TRANSIENT_SQLSTATES = ("08", "40", "53", "55", "57", "58", "25", "26")
_TRANSIENT_SQLITE_ERRORS = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_IOERR", "SQLITE_CANTOPEN")


class LedgerUnavailable(Exception):
    """The database is away or busy. A commit may have succeeded all the same."""


class LedgerBlocked(LedgerUnavailable):
    """Another transaction holds a lock that this one needs. Other rows may well be free."""


class LedgerFull(LedgerUnavailable):
    """The disk has no room for this transaction. A smaller one may still fit."""


def explain(error: BaseException, location: str) -> Exception | None:
    """Returns the exception to raise in place of a driver's, or None if the statement itself is at fault."""
    sqlstate, sqlite_name = getattr(error, "sqlstate", None), getattr(error, "sqlite_errorname", "")
    reason = str(error).strip().partition("\n")[0]
    message = f"Cannot use the ledger at {location}: {reason}"
    if sqlite_name == "SQLITE_NOTADB":
        return ConfigurationError(f"{location} is not a SQLite database.")
    if isinstance(error, psycopg.errors.InsufficientPrivilege):
        return LedgerUnavailable(f"{message}. Grant its user that right.")
    if isinstance(error, psycopg.errors.LockNotAvailable | psycopg.errors.DeadlockDetected):
        return LedgerBlocked(f"Another transaction holds a lock in the ledger at {location}.")
    if isinstance(error, psycopg.errors.DiskFull) or sqlite_name == "SQLITE_FULL":
        return LedgerFull(message)
    if sqlstate:
        transient = sqlstate.startswith(_TRANSIENT_SQLSTATES)
    elif isinstance(error, psycopg.Error):
        transient = isinstance(error, psycopg.OperationalError | psycopg.InterfaceError)
    else:
        transient = not isinstance(error, sqlite3.Error) or sqlite_name.startswith(_TRANSIENT_SQLITE_ERRORS)
    return LedgerUnavailable(message) if transient else None
