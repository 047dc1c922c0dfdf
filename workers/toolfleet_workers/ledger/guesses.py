"""Sending a whole transaction to PostgreSQL in one round trip, by guessing what it would have read.

Most transactions ask questions whose answer is nearly always the same: the turn is new, the key and the resource
are free, the worker's copy of a turn is current, and no call waits for what is released. Such a transaction goes on as
if it had those answers, and sends the checks along with its writes and its commit. The server writes only if every
check passes. Otherwise nothing has changed, and the caller gets `WrongGuess` and runs the transaction again, asking.

Guessing ends with the first statement whose answer is really needed, since a later check could not take writes back.
"""

import re
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import orjson
from sqlalchemy import Executable

from toolfleet_workers.ledger import commands, sql
from toolfleet_workers.ledger.commands import Command
from toolfleet_workers.lifecycle.records import TurnRecord

#: The most seconds by which a guess of the database's clock may be behind it. It may never be ahead.
_CLOCK_LAG = 0.25
_RIGHT = "(SELECT is_right FROM guess)"
_WAS_RIGHT = f"current_setting('{sql.NEW_IDS}') <> ''"


class WrongGuess(Exception):
    """The transaction has written nothing."""


class Guesses:
    """What a transaction has taken for granted so far. It must be sent within `stall` seconds."""

    def __init__(self, now: float, stall: float) -> None:
        self._clock_offset, self._latest = now - time.monotonic(), now + stall
        self._locks: list[Command] = []
        self._checks: dict[Executable, list[Sequence[Any]]] = {}
        self._inserts: dict[Executable, list[Sequence[Any]]] = {}
        self._new_turns: list[TurnRecord] = []
        self._insert_turns: Executable | None = None

    def lock(self, statement: Executable, rows: Sequence[Sequence[Any]], **parameters: Any) -> None:
        """Has a statement run before the checks, so that they see all that was committed under its locks."""
        self._locks.append(commands.of(statement, orjson.dumps(rows), parameters))

    def finds_nothing(self, query: Executable, rows: Sequence[Sequence[Any]]) -> None:
        """Guesses that a query of these rows finds nothing. It does not see the transaction's own writes."""
        if rows:
            self._checks.setdefault(query, []).extend(rows)

    def insert(self, statement: Executable, rows: Sequence[Sequence[Any]]) -> None:
        """Adds rows that the transaction's other writes may change. Another's row in their place is a wrong guess."""
        if rows:
            self._inserts.setdefault(statement, []).extend(rows)

    def insert_turn(self, statement: Executable, turn: TurnRecord, row: Sequence[Any]) -> None:
        """Gives a new turn a provisional id, or replaces the row of one that has it. The statement returns `id`."""
        self._insert_turns, rows = statement, self._inserts.setdefault(statement, [])
        if turn.id > sql.PROVISIONAL:
            rows[turn.id - sql.PROVISIONAL - 1] = row
        else:
            rows.append(row)
            self._new_turns.append(turn)
            turn.id = sql.PROVISIONAL + len(rows)

    def commands(self, writes: dict[Executable, list[Sequence[Any]]]) -> tuple[list[Command], int]:
        """Returns the commands that check the guesses and then write, and the index of the one with the verdict."""
        first, later = (self._inserts, writes) if self._inserts else (writes, {})
        following = [Command(_following(*later), [*map(orjson.dumps, later.values())])] if later else []
        text = _checking(tuple(self._checks), tuple(first), self._insert_turns)
        rows = [*map(orjson.dumps, (*self._checks.values(), *first.values()))]
        # The server cannot end a stalled transaction that it has not heard of. Its lease and keys may be out of date.
        clock = orjson.dumps(min(time.monotonic() + self._clock_offset, self._latest - _CLOCK_LAG))
        return [*self._locks, Command(text, [clock, *rows]), *following], len(self._locks)

    def confirm(self, verdict: bytes | None) -> None:
        """Gives the new turns their real ids, or raises `WrongGuess`."""
        if not verdict:
            raise WrongGuess
        for turn, real in zip(self._new_turns, re.findall(rb"\d+", verdict), strict=True):
            turn.id = int(real)


@lru_cache(maxsize=256)
def _checking(checks: tuple[Any, ...], writes: tuple[Any, ...], insert_turns: Any) -> bytes:
    """The verdict is empty for a wrong guess. Otherwise it is the new turns' ids, each with a comma after it."""
    right = [f"{sql.POSTGRESQL_CLOCK} - $1::float8 BETWEEN 0 AND {_CLOCK_LAG}"]
    right += [f"NOT EXISTS ({commands.text_of(check, f'${n}')})" for n, check in enumerate(checks, 2)]
    parts, ids = list[str](), "NULL"
    for n, write in enumerate(writes, 2 + len(checks)):
        # PostgreSQL runs the last one first. Keys must come before holds, as in a transaction that does not guess.
        parts.insert(0, f"write{n} AS ({commands.text_of(write, f'CASE WHEN {_RIGHT} THEN ${n} END')})")
        if write is insert_turns:
            ids = f"(SELECT string_agg(id::text, ',' ORDER BY id) FROM write{n})"
    parts.insert(0, f"guess AS MATERIALIZED (SELECT {' AND '.join(right)} AS is_right)")
    verdict = f"CASE WHEN {_RIGHT} THEN concat({ids}, ',') ELSE '' END"
    return f"WITH {', '.join(parts)} SELECT set_config('{sql.NEW_IDS}', {verdict}, true)".encode()


@lru_cache(maxsize=256)
def _following(*writes: Any) -> bytes:
    parts = [
        f"write{n} AS ({commands.text_of(write, f'CASE WHEN {_WAS_RIGHT} THEN ${n} END', provisional_ids=True)})"
        for n, write in enumerate(writes, 1)
    ]
    return f"WITH {', '.join(parts)} SELECT".encode()
