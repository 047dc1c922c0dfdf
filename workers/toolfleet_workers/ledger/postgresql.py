"""The ledger in PostgreSQL.

The statements on every call's path go through psycopg's `pq` layer. A cursor would give up the GIL
several times for each, and take twice as long over a small one. Commands that need no answer from each other
share a round trip, in libpq's pipeline mode.

Nothing is left in the session but prepared statements, and those only if the session is this connection's own. So a
pooler such as PgBouncer may give each transaction to another server process.
"""

import contextlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import orjson
import psycopg
from psycopg import generators, pq, waiting
from psycopg.abc import PQGen
from psycopg.adapt import Transformer
from sqlalchemy import Connection, Executable

from toolfleet_contracts.text import digest
from toolfleet_workers.ledger import commands
from toolfleet_workers.ledger.commands import Command
from toolfleet_workers.ledger.guesses import Guesses, WrongGuess
from toolfleet_workers.ledger.payloads import Codec
from toolfleet_workers.ledger.sql import POSTGRESQL_CLOCK
from toolfleet_workers.ledger.tx import Mode, Tx

_WENT_WELL = (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK)
_BEGIN, _COMMIT = Command(b"BEGIN ISOLATION LEVEL READ COMMITTED"), Command(b"COMMIT")
_PREPARED = "toolfleet_prepared"
_WAKE_EVERY = 1.0
#: Each combination of writes is a statement of its own, whose plan the server keeps in memory.
_MOST_PREPARED = 150


class PostgresqlTx(Tx):
    def __init__(self, connection: Connection, codec: Codec) -> None:
        super().__init__(connection, codec)
        self._pq: pq.abc.PGconn = self.driver.pgconn
        #: The name of each prepared statement. It is None if statements are not to be prepared.
        self._prepared: dict[bytes, bytes] | None = None
        self._beginning: list[Command] = []

    def begin(self, mode: Mode, guess_now: float | None = None) -> None:
        info = self.connection.info
        self._prepared, self._beginning = info.get(_PREPARED), [_BEGIN, _settings(mode)]
        if guess_now is not None and _PREPARED in info:
            self.now, self.guesses = guess_now, Guesses(guess_now, mode.stall)
            return
        begun = self._exchange(self._beginning)[-1]
        self.now = float(begun.get_value(0, 0) or b"")
        # A pooler makes up the process id that it tells a client when it connects.
        is_own = int(begun.get_value(0, 1) or b"") == self._pq.backend_pid
        self._prepared = info.setdefault(_PREPARED, {} if is_own else None)

    def cancel(self) -> None:
        """Asks the server to end the statement that runs. Any thread may call this."""
        with contextlib.suppress(psycopg.Error):
            self.driver.cancel_safe(timeout=1)

    def flush(self) -> None:
        if self._writes or self.guesses:
            self._send()

    def commit(self) -> None:
        self._send(_COMMIT)

    def roll_back(self) -> None:
        if self._pq.pipeline_status:
            raise psycopg.OperationalError("The connection was left in the middle of an exchange.")
        if self._pq.transaction_status != pq.TransactionStatus.IDLE:
            _check(self._pq.exec_(b"ROLLBACK"))

    def _run_rows(self, statement: Executable, rows: bytes, parameters: dict[str, Any]) -> Sequence[Any]:
        result = self._send(commands.of(statement, rows, parameters))
        if not result.ntuples:
            return ()
        loader = Transformer(self.driver)
        loader.set_pgresult(result)
        return loader.load_rows(0, result.ntuples, tuple)

    def _send(self, *last: Command) -> pq.abc.PGresult:
        """Sends all that has been deferred, and then `last`, in one round trip. Returns the last result."""
        (guesses, self.guesses), (writes, self._writes) = (self.guesses, None), (self._writes, {})
        if not guesses:
            deferred = [commands.of_writes(list(writes), [*map(orjson.dumps, writes.values())])] if writes else []
            return self._exchange([*deferred, *last])[-1]
        deferred, verdict = guesses.commands(writes)
        try:
            results = self._exchange([*self._beginning, *deferred, *last])
        except psycopg.errors.UniqueViolation:  # another transaction got in between a check and its insert
            raise WrongGuess from None
        guesses.confirm(results[len(self._beginning) + verdict].get_value(0, 0))
        return results[-1]

    def _exchange(self, sent: Sequence[Command]) -> list[pq.abc.PGresult]:
        """Once a command has failed, the server skips the rest."""
        if self._prepared and len(self._prepared) > _MOST_PREPARED:
            _check(self._pq.exec_(b"DEALLOCATE ALL"))
            self._prepared.clear()
        # Preparing takes locks, so the transaction's timeouts must be set first.
        if sent[0] is _BEGIN and any(map(self._is_unprepared, sent[2:])):
            return self._exchange(sent[:2]) + self._exchange(sent[2:])
        connection, names = self._pq, [self._name_of(command) for command in sent]
        connection.enter_pipeline_mode()
        for name, (text, values) in zip(names, sent, strict=True):
            if name:
                connection.send_query_prepared(name, values)
            else:
                connection.send_query_params(text, values)
        connection.pipeline_sync()
        results: list[pq.abc.PGresult] = []
        try:
            waiting.wait(self._fetch_all(results), connection.socket, _WAKE_EVERY)
            connection.exit_pipeline_mode()
        except psycopg.OperationalError:
            _check(*results)  # the server may have said why it closed the connection
            raise
        _check(*results)
        return results

    def _fetch_all(self, results: list[pq.abc.PGresult]) -> PQGen[None]:
        """It waits on the socket, since `get_result` would keep the GIL while it waits."""
        yield from generators.send(self._pq)
        while True:
            if (result := (yield from generators.fetch(self._pq))) is None:
                raise psycopg.OperationalError(self._pq.get_error_message())
            if result.status == pq.ExecStatus.PIPELINE_SYNC:
                return
            results.append(result)
            yield from generators.fetch(self._pq)  # None, which ends each command's results

    def _is_unprepared(self, command: Command) -> bool:
        return self._prepared is not None and command is not _COMMIT and command.text not in self._prepared

    def _name_of(self, command: Command) -> bytes | None:
        if self._prepared is None or command is _COMMIT:
            return None
        if not (name := self._prepared.get(command.text)):
            name = f"toolfleet_{digest(command.text.decode())}".encode()
            _check(self._pq.prepare(name, command.text))
            self._prepared[command.text] = name
        return name


def _check(*results: pq.abc.PGresult) -> None:
    for result in results:
        if result.status not in _WENT_WELL:
            # An error without an SQLSTATE comes from libpq itself, and means that the connection has failed.
            if result.error_field(pq.DiagnosticField.SQLSTATE):
                raise psycopg.errors.error_from_result(result)
            raise psycopg.OperationalError(result.get_error_message())


@lru_cache
def _settings(mode: Mode) -> Command:
    """Returns the command that reads the clock and makes a transaction's settings.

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
    return Command(f"SELECT {POSTGRESQL_CLOCK}, pg_backend_pid(), {local}".encode())
