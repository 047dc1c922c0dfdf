"""Statements as PostgreSQL gets them: text with numbered parameters. Several writes can be made one statement."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy.dialects.postgresql.psycopg import dialect

from toolfleet_workers.ledger.sql import ROWS

_PARAMETER = re.compile(r"\$(\d+)")


class Command(NamedTuple):
    text: bytes
    values: Sequence[bytes] = ()


def of(statement: Any, rows: bytes, parameters: dict[str, Any]) -> Command:
    text, names, constants = _compiled(statement)
    values = [rows if name.startswith(ROWS) else str(parameters.get(name, constants[name])).encode() for name in names]
    return Command(text.encode(), values)


def of_writes(writes: Sequence[Any], rows: Sequence[bytes]) -> Command:
    return Command(_as_one(*writes), rows)


def text_of(statement: Any, rows: str, **options: Any) -> str:
    """Returns a statement with this expression for its rows, which must be its only parameter."""
    text, names, _ = _compiled(statement, **options)
    assert all(name.startswith(ROWS) for name in names)
    return _PARAMETER.sub(lambda _: rows, text)


@lru_cache(maxsize=256)
def _compiled(statement: Any, **options: Any) -> tuple[str, list[str], dict[str, Any]]:
    """Returns a statement's text, the names of $1, $2 and so on, and the values of those that are constants."""
    numbered = dialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
    vars(numbered).update(options)
    compiled = statement.compile(dialect=numbered)
    return str(compiled), compiled.positiontup, compiled.params


@lru_cache(maxsize=256)
def _as_one(*writes: Any) -> bytes:
    parts = [f"write{n} AS ({text_of(write, f'${n}')})" for n, write in enumerate(writes, 1)]
    return f"WITH {', '.join(parts)} SELECT".encode()
