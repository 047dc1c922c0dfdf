"""Passing on a running call's progress. However often it is reported, at most four values a second are stored."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from toolfleet_contracts.events import CallProgress

log = logging.getLogger("toolfleet")

EVERY = 0.25
_LONGEST_MESSAGE = 500


class ProgressReports:
    """Any thread may call `report`. `flush` and `store` run on `loop`.

    mask: makes a message safe to store, within a length.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, mask: Callable[[str, int], str], store: Callable[[str], None]
    ) -> None:
        self._loop = loop
        self._mask = mask
        self._store = store
        self._latest: tuple[Any, Any, Any] | None = None
        self._stored: tuple[Any, Any, Any] | None = None
        self._next_at = 0.0
        self._flush_planned = False

    def report(self, done: float, total: float | None, message: str | None) -> None:
        self._latest = (done, total, message)
        if not self._flush_planned:
            self._flush_planned = True
            self._loop.call_soon_threadsafe(self._loop.call_later, self._next_at - time.monotonic(), self.flush)

    def flush(self) -> None:
        self._flush_planned = False
        if (latest := self._latest) is None or latest is self._stored:
            return
        self._stored, self._next_at = latest, time.monotonic() + EVERY
        done, total, message = latest
        try:
            progress = CallProgress(done=_number(done), total=None if total is None else _number(total))
            progress.message = None if message is None else self._mask(str(message), _LONGEST_MESSAGE)
        except Exception:  # raising in the handler would leave a write in doubt
            log.warning("Progress was dropped: ctx.progress takes two finite numbers and a text.")
        else:
            self._store(progress.model_dump_json(exclude_none=True))


def _number(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError
    return int(value) if value == int(value) else float(value)
