"""The receipts' table. A receipt is written first in a handler's transaction, so it commits if and only if that does.

Its primary key lets one transaction for a call be open at a time, and at most one commit.
"""

import time
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import orjson

DDL = (
    """CREATE TABLE IF NOT EXISTS toolfleet_receipts (
    ref        text PRIMARY KEY,
    fleet      text NOT NULL,
    created_at double precision NOT NULL,
    state      text NOT NULL,
    body       text
)""",
    "CREATE INDEX IF NOT EXISTS toolfleet_receipts_by_age ON toolfleet_receipts (fleet, created_at, ref)",
    "CREATE INDEX IF NOT EXISTS toolfleet_receipts_to_empty ON toolfleet_receipts (fleet, created_at, ref)"
    "\n    WHERE body IS NOT NULL",
)
_ADD = (
    "INSERT INTO toolfleet_receipts (ref, fleet, created_at, state) VALUES (:ref, :fleet, :now, :state)"
    " ON CONFLICT (ref) DO NOTHING RETURNING ref"
)

#: open: the handler has not ended, so only a COMMIT of its own can have stored this.
#: void: no transaction for the call has committed, and now none can.
ReceiptState = Literal["open", "succeeded", "deferred", "void"]


class Receipt(NamedTuple):
    state: ReceiptState
    body: Any = None


class Sql(Protocol):
    """An open transaction."""

    @property
    def is_postgresql(self) -> bool: ...

    def run(self, statement: str, **values: Any) -> Sequence[Sequence[Any]]:
        """Runs a statement whose parameters are written as `:name`, and returns its rows."""


def has_table(sql: Sql) -> bool:
    on_sqlite = "SELECT max(name) FROM sqlite_master WHERE name = 'toolfleet_receipts'"
    return sql.run("SELECT to_regclass('toolfleet_receipts')" if sql.is_postgresql else on_sqlite)[0][0] is not None


def make_table(sql: Sql) -> None:
    if sql.is_postgresql:  # IF NOT EXISTS does not cover a table that another worker is making
        sql.run("SELECT CAST(pg_advisory_xact_lock(1919247205) AS text)")
    for statement in DDL:
        sql.run(statement)


def bound_waits(sql: Sql, seconds: float) -> None:
    """Has the server end a transaction whose worker is paused or cut off, since it would block the next attempt."""
    if sql.is_postgresql:
        setting = "SELECT set_config('idle_in_transaction_session_timeout', :limit, true)"
        sql.run(setting, limit=str(min(round(1000 * seconds), 2**31 - 1)))


def add(sql: Sql, fleet: str, ref: str, state: ReceiptState) -> Receipt | None:
    """Adds a receipt, once any other transaction for the call has ended. If it has one already, returns that."""
    if sql.run(_ADD, ref=ref, fleet=fleet, now=time.time(), state=state):
        return None
    ((found, body),) = sql.run("SELECT state, body FROM toolfleet_receipts WHERE ref = :ref", ref=ref)
    return Receipt(found, body and orjson.loads(body))


def fill_in(sql: Sql, ref: str, receipt: Receipt) -> None:
    body = orjson.dumps(receipt.body, default=list).decode()
    filling = (
        "UPDATE toolfleet_receipts SET state = :state, body = :body WHERE ref = :ref AND state = 'open' RETURNING ref"
    )
    if not sql.run(filling, ref=ref, state=receipt.state, body=body):
        raise RuntimeError("The handler has rolled back the whole transaction, with a statement of its own.")


def older_than(
    sql: Sql, fleet: str, cutoff: float, after: tuple[float, str], count: int, with_body: bool
) -> list[tuple[float, str]]:
    """Returns the time and the ref of the oldest receipts that follow `after`."""
    old = (
        "SELECT created_at, ref FROM toolfleet_receipts WHERE fleet = :fleet AND created_at < :cutoff"
        f"{' AND body IS NOT NULL' if with_body else ''}"
        " AND (created_at, ref) > (:since, :ref) ORDER BY created_at, ref LIMIT :count"
    )
    rows = sql.run(old, fleet=fleet, cutoff=cutoff, since=after[0], ref=after[1], count=count)
    return [(created_at, ref) for created_at, ref in rows]


def delete(sql: Sql, refs: Sequence[str], only_body: bool) -> None:
    if named := {f"ref{index}": ref for index, ref in enumerate(refs)}:
        action = "UPDATE toolfleet_receipts SET body = NULL" if only_body else "DELETE FROM toolfleet_receipts"
        sql.run(f"{action} WHERE ref IN ({', '.join(f':{name}' for name in named)})", **named)
