"""Writing CSV whose text a spreadsheet does not take for a formula, a number or a date."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

_CHUNK = 64 * 1024
#: Words, JSON objects and lists, and paths are text to any spreadsheet, unless they spell a truth value or a date.
_PLAIN = re.compile(
    r"(?!(true|false)\s*$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d)[a-z{\[/]", re.I | re.A
)
#: Where the list separator is a semicolon, a spreadsheet starts a new cell at one, even inside quotes.
_FORMULA_WITHIN = re.compile(r'(?<=[;\t\r\n])(?=[ "]*[=+@-])')


def as_text(cell: str) -> str:
    """Puts an apostrophe before whatever could be read as something other than text."""
    cell = _FORMULA_WITHIN.sub("'", cell)
    return cell if not cell or _PLAIN.match(cell) else f"'{cell}"


def chunks(columns: Sequence[str], rows: Iterable[Sequence[int | str | None]]) -> Iterator[str]:
    buffer = io.StringIO()
    buffer.write("\ufeff")  # without it, Excel does not read UTF-8
    writer = csv.writer(buffer)
    writer.writerow(columns)
    for row in rows:
        writer.writerow([as_text(cell) if isinstance(cell, str) else cell for cell in row])
        if buffer.tell() >= _CHUNK:
            yield buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
    yield buffer.getvalue()
