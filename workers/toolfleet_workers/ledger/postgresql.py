"""The ledger in PostgreSQL.

The statements on every call's path go through psycopg's `pq` layer. A cursor would give up the GIL
several times for each, and take twice as long over a small one.

Nothing is left in the session but prepared statements, and those only if the session is this connection's own. So a
pooler such as PgBouncer may give each transaction to another server process.
"""

import contextlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from sqlalchemy import Connection, Executable, select
from sqlalchemy.dialects.postgresql.psycopg import dialect

from toolfleet_contracts.text import digest
from toolfleet_workers.ledger.payloads import Codec
from toolfleet_workers.ledger.sql import POSTGRESQL_CLOCK, ROWS
from toolfleet_workers.ledger.tx import Mode, Tx

_WENT_WELL = (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK)


class PostgresqlTx(Tx):
    def __init__(self, connection: Connection, codec: Codec) -> None:
        super().__init__(connection, codec)
        self._pq: pq.abc.PGconn = self.driver.pgconn
        #: The name of each prepared statement. It is None if statements are not to be prepared.
        self._prepared: dict[bytes, bytes] | None = None

    def begin(self, mode: Mode) -> None:
        begun = self._checked(self._pq.exec_(_begin(mode)))
        self.now = float(begun.get_value(0, 0) or b"")
        # A pooler makes up the process id that it tells a client when it connects.
        if int(begun.get_value(0, 1) or b"") == self._pq.backend_pid:
            self._prepared = self.connection.info.setdefault("toolfleet_prepared", {})

    def cancel(self) -> None:
        """Asks the server to end the statement that runs. Any thread may call this."""
        with contextlib.suppress(psycopg.Error):
            self.driver.cancel_safe(timeout=1)

    def end(self, commit: bool) -> None:
        self._checked(self._pq.exec_(b"COMMIT" if commit else b"ROLLBACK"))

    def _run_rows(self, statement: Executable, rows: bytes, parameters: dict[str, Any]) -> Sequence[Any]:
        text, names, constants = _compiled(statement)
        values = [
            rows if name.startswith(ROWS) else str(parameters.get(name, constants[name])).encode() for name in names
        ]
        result = self._send(text, values)
        if not result.ntuples:
            return ()
        loader = Transformer(self.driver)
        loader.set_pgresult(result)
        return loader.load_rows(0, result.ntuples, tuple)

    def _write(self, statements: Sequence[Executable], rows: Sequence[bytes]) -> None:
        text, order = _as_one(*statements)
        self._send(text, [rows[index] for index in order])

    def _send(self, text: bytes, values: Sequence[bytes]) -> pq.abc.PGresult:
        if self._prepared is None:
            return self._checked(self._pq.exec_params(text, values))
        if not (name := self._prepared.get(text)):
            name = f"toolfleet_{digest(text.decode())}".encode()
            self._checked(self._pq.prepare(name, text))
            self._prepared[text] = name
        return self._checked(self._pq.exec_prepared(name, values))

    def _checked(self, result: pq.abc.PGresult) -> pq.abc.PGresult:
        if result.status in _WENT_WELL:
            return result
        # An error without an SQLSTATE comes from libpq itself, and means that the connection has failed.
        if result.error_field(pq.DiagnosticField.SQLSTATE):
            raise psycopg.errors.error_from_result(result)
        raise psycopg.OperationalError(result.get_error_message())


@lru_cache
def _begin(mode: Mode) -> bytes:
    """Returns SQL that begins a transaction, reads the clock and makes its settings, in one round trip.

    Every statement here finds its rows through an index. A prepared one keeps its plan, and if that
    was made while a table was empty, it would otherwise go on scanning the table as it grows.
    """
    settings = {
        **dict.fromkeys(["enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit"], "off"),
        "plan_cache_mode": "force_custom_plan" if mode.large else "force_generic_plan",
        "lock_timeout": round(mode.lock_wait * 1000),
        "statement_timeout": round(mode.statement * 1000),
        "idle_in_transaction_session_timeout": round(mode.stall * 1000),
        **({} if mode.durable else {"synchronous_commit": "off"}),
    }
    local = ", ".join(f"set_config('{name}', '{value}', true)" for name, value in settings.items())
    return f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT {POSTGRESQL_CLOCK}, pg_backend_pid(), {local}".encode()


@lru_cache(maxsize=256)
def _compiled(statement: Any) -> tuple[bytes, list[str], dict[str, Any]]:
    """Returns a statement's text, the names of $1, $2 and so on, and the values of those that are constants."""
    compiled = statement.compile(dialect=dialect(paramstyle="numeric_dollar"))  # type: ignore[no-untyped-call]
    return str(compiled).encode(), compiled.positiontup, compiled.params


@lru_cache(maxsize=256)
def _as_one(*writes: Any) -> tuple[bytes, list[int]]:
    """Combines writes into one statement, as CTEs. Returns its text, and which write's rows each parameter takes."""
    text, names, _ = _compiled(select().add_cte(*(write.cte(f"write{n}") for n, write in enumerate(writes))))
    owners = {name: index for index, write in enumerate(writes) for name in _compiled(write)[1]}
    return text, [owners[name] for name in names]
