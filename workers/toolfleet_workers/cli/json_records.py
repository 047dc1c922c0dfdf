"""Splits a file into JSON values without holding it whole: one on each line, indented, or in one array."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from toolfleet_workers.server import exact_json

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
#: A comment, or the fence of a Markdown code block.
_REMARKS = ("#", "//", "```")
_ARRAY_START = re.compile(r"\[\s*+(?=\{|\Z)")
_BETWEEN = re.compile(r"[\s,]*+(?:\][\s,]*+\Z)?")


def _number(digits: str) -> Any:
    """A float holds 15 digits. A longer number keeps its text, so that an amount is not rounded."""
    return exact_json.loads(digits) if len(digits) > 15 else float(digits)


_decode = json.JSONDecoder(object_pairs_hook=exact_json.without_repeats, parse_float=_number).raw_decode


@dataclass(slots=True)
class Record:
    """A line, or the lines that one value is spread over."""

    #: The number of its first line.
    number: int
    #: Its length in bytes, and the offset in the file at which it ends.
    size: int = 0
    end: int = 0
    values: list[Any] = field(default_factory=list)
    fault: str | None = None


@dataclass(slots=True)
class _Open:
    """A record whose brackets have not closed yet."""

    record: Record
    indent: int
    lines: list[str] = field(default_factory=list)
    length: int = 0
    depth: int = 0


def read_records(file: TextIO, longest: int) -> Iterator[Record]:
    """`file` must be opened with errors="surrogateescape", so that a bad byte spoils only its own record."""
    current: _Open | None = None
    end = 0
    for number, (line, size) in enumerate(_lines(file, longest), 1):
        end += size
        line = line.removeprefix("\ufeff")  # each of several concatenated files may have a BOM
        text, indent = line.strip(), len(line) - len(line.lstrip())
        if len(line) <= longest and (not text or text.startswith(_REMARKS)):
            continue
        if current and text.startswith("{") and indent <= current.indent:  # the one before was cut short
            yield _closed(current, longest)
            current = None
        if current is None:
            current = _Open(Record(number), indent)
            text = text[start.end() :] if (start := _ARRAY_START.match(text)) else text
        current.record.size, current.record.end = current.record.size + size, end
        current.length += len(line)
        if current.length <= longest:
            current.lines.append(text)
        bare = _STRING.sub("", text)
        current.depth += sum(map(bare.count, "{[")) - sum(map(bare.count, "}]"))
        if current.depth <= 0 or len(line) > longest:
            yield _closed(current, longest)
            current = None
    if current:
        yield _closed(current, longest)


def _lines(file: TextIO, longest: int) -> Iterator[tuple[str, int]]:
    """Each line with its size in bytes. Of one that is too long, only the beginning is kept."""
    while line := file.readline(longest + 1):
        rest, size = line, _size(line)
        while len(line) > longest and not rest.endswith("\n") and (rest := file.readline(longest)):
            size += _size(rest)
        yield line, size


def _size(text: str) -> int:
    return len(text.encode(errors="surrogateescape"))


def _closed(current: _Open, longest: int) -> Record:
    record = current.record
    if current.length > longest:
        record.fault = f"longer than {longest:,} characters (4 times max_turn_bytes)"
        return record
    try:
        record.values = _values("\n".join(current.lines))
    except UnicodeError:
        record.fault = "not UTF-8 text; save the file as UTF-8"
    except json.JSONDecodeError as error:
        place = f"column {error.colno}" + (f" of its line {error.lineno}" if len(current.lines) > 1 else "")
        record.fault = f"not one whole JSON object: {_cause(error)} at {place}"
    except ValueError as error:
        record.fault = str(error)
    except RecursionError:
        record.fault = "nested too deeply"
    return record


def _values(text: str) -> list[Any]:
    if b"\x00" in text.encode():
        raise UnicodeError
    values, at = [], 0
    while (between := _BETWEEN.match(text, at)) and between.end() < len(text):
        value, at = _decode(text, between.end())
        values.append(value)
    return values


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not after or error.msg.startswith("Unterminated"):
        return "it is cut short"
    if "trailing comma" in error.msg or (before.endswith(",") and after[0] in "}]"):
        return "a trailing comma"
    if after[0] in "'\u2018\u2019\u201c\u201d\u201e":
        return 'single or curly quotes in place of "'
    if after.startswith(("True", "False", "None")):
        return "Python's True, False or None in place of true, false or null"
    if after.startswith(("#", "//", "/*")):
        return "a comment that is not on a line of its own"
    return error.msg.removesuffix(" at") if before else "text that is not JSON"
