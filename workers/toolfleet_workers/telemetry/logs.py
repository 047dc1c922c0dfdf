"""A worker process's log: text or JSON, with the ids of the call that a line is about."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

from toolfleet_workers.observing.exceptions import describe
from toolfleet_workers.observing.logs import current_attempt, ids
from toolfleet_workers.settings import Settings

#: Their warnings quote messages, rows and the text of exceptions.
_LIBRARIES = frozenset({"celery", "kombu", "amqp", "redis", "sqlalchemy", "psycopg", "asyncio", "concurrent"})
_IDS = ("call", "tool", "tenant", "trace_id")
_PLACEHOLDER = re.compile(r"%(?:\(\w+\))?[-#0 +]*[0-9.]*[a-z]")


def start(level: str, settings: Settings, fleet: str) -> None:
    """Sets logging up. An application that has done so keeps its handlers. Libraries' records are made safe."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(fleet) if settings.log_format == "json" else _Text())
    logging.basicConfig(level="WARNING", handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("toolfleet").setLevel(level.upper())
    make_record = logging.getLogRecordFactory()

    def make_safe_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if (record.name or "").partition(".")[0] in _LIBRARIES:
            _withhold(record, settings.log_exception_text)
        return record

    logging.setLogRecordFactory(make_safe_record)


def _withhold(record: logging.LogRecord, exception_text: bool) -> None:
    """Keep the library's own words, and of what it filled in only numbers and exceptions' classes."""

    def shown(value: object) -> str:
        if isinstance(value, BaseException):
            return repr(value) if exception_text else type(value).__name__
        wording = isinstance(value, str) and value.startswith("consumer: Connection to broker lost")
        return str(value) if wording or isinstance(value, int | float) else "…"

    if record.args:
        values = iter(record.args if isinstance(record.args, tuple) else ())
        message = _PLACEHOLDER.sub(lambda _: shown(next(values, None)), str(record.msg)).strip()
    else:  # already filled in, so it is cut where a value could begin
        message = re.split(r"""[:'"<{\[(]""", str(record.msg))[0].strip()
    if record.exc_info and record.exc_info[1]:
        message += "\n" + describe(record.exc_info[1], exception_text)
    record.msg, record.args, record.exc_info = message, (), None


def _ids(record: logging.LogRecord) -> dict[str, str]:
    """Returns the record's own ids, and else those of the call whose handler or hook wrote it."""
    own = {name: str(getattr(record, name)) for name in _IDS if hasattr(record, name)}
    if attempt := current_attempt.get():
        call = next((call for call in attempt.calls if call.ref == own.get("call")), attempt.calls[0])
        if call.ref == own.get("call", call.ref):
            return ids(call.ref, attempt.tool_name, attempt.tenant, call.trace) | own
    return own


class _Text(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        first, newline, rest = super().formatMessage(record).partition("\n")
        known = "".join(f" {name}={json.dumps(value)}" for name, value in _ids(record).items())
        return first + known + newline + rest


class _Json(logging.Formatter):
    def __init__(self, fleet: str) -> None:
        super().__init__("%(message)s")
        self._fleet = fleet

    def format(self, record: logging.LogRecord) -> str:
        message, _, detail = super().format(record).partition("\n")
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "fleet": self._fleet,
            "message": message,
        }
        return json.dumps(line | _ids(record) | ({"detail": detail} if detail else {}))
