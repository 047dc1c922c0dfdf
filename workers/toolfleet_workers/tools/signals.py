"""The exceptions by which a handler says how its attempt ended. Any other leaves uncertain what it changed."""

import math
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from toolfleet_contracts import NextStep
from toolfleet_workers.tools.limit import Limit

LONGEST_WAIT = 24 * 3600
#: A longer wait for deferred work could end on a date that cannot be written.
_CENTURY = 100 * 365 * LONGEST_WAIT
#: A number from here on is a moment after 2001, and not a wait of over 31 years.
_EPOCH_TIME = 1e9


class ToolError(Exception):
    """The call failed for good and changed nothing. The model is shown the code and the message."""

    def __init__(self, code: str, message: str, next_step: NextStep | str = NextStep.DO_NOT_RETRY) -> None:
        super().__init__(code, message)
        self.code = str(code)
        self.message = str(message)
        self.next_step = NextStep(next_step)


class Retry(Exception):
    """This attempt changed nothing; try again later, which spends one of the tool's retries.

    With `after`, in seconds, it also pauses `limit` on every worker: by default, the narrowest of
    the tool's limits.
    """

    def __init__(self, after: float | None = None, limit: Limit | None = None) -> None:
        super().__init__(after)
        self.after = None if after is None or math.isnan(after) else min(_as_wait(after), LONGEST_WAIT)
        self.limit = limit


class Deferred(Exception):
    """The work has started and ends later: by `client.complete` or `client.fail`, or by the tool's `poll` hook.

    job: any JSON that names the work upstream. The `poll` and `cancel` hooks get it.
    within: the seconds after which a read has failed and a write is unknown. A poll cannot extend them.
    note: what the model is told meanwhile.
    poll_after: the seconds until the next poll.
    """

    def __init__(
        self, job: Any = None, *, within: float = LONGEST_WAIT, note: str | None = None, poll_after: float | None = None
    ) -> None:
        super().__init__()
        if not 0 < within < math.inf or not 0 <= (poll_after or 0) < math.inf:
            raise ValueError("within and poll_after are numbers of seconds, and within is more than 0.")
        self.job = job
        self.within = float(min(within, _CENTURY))
        self.note = None if note is None else str(note)
        self.poll_after = None if poll_after is None else _as_wait(float(poll_after))


def lineage(kind: type[BaseException]) -> list[str]:
    """Return the full names of an exception class and its ancestors, which can be compared across processes."""
    return [f"{ancestor.__module__}.{ancestor.__qualname__}" for ancestor in kind.__mro__]


def retry_after(header: str | Mapping[str, str] | None, default: float = 1.0) -> float:
    """Seconds to wait, from a Retry-After header (seconds, a date or an epoch time), or from all the headers."""
    if header is not None and not isinstance(header, str):
        header = next((value for name, value in header.items() if name.lower() == "retry-after"), None)
    text = (header or "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return _as_wait(float(text))
    try:
        moment = parsedate_to_datetime(text)
    except ValueError:
        return default
    return max(0, (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds())


def _as_wait(number: float) -> float:
    """Returns seconds to wait. An epoch time may be in seconds, milliseconds, microseconds or nanoseconds."""
    for unit in (1e9, 1e6, 1e3, 1):
        if number >= _EPOCH_TIME * unit:
            return max(number / unit - time.time(), 0)
    return max(number, 0)
