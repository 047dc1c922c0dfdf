"""A cap on what calls may spend, shared by every worker and by every tool that names it."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from toolfleet_contracts.codes import Refused
from toolfleet_workers.tools.limit import Scoped
from toolfleet_workers.tools.rules import as_cost


class Budget(Scoped):
    """
    limit: the most that may be spent in a window.
    window: after how long it renews, by the calendar of `timezone`. By default it never does.
    per: what gets a budget of its own, as for `Limit`.
    cost: a function of `(args)` or `(ctx, args)` that says what a call spends. By default it is 1.
    when_exceeded: whether a call that does not fit is rejected, or goes to an approver.
    """

    def __init__(
        self,
        name: str,
        *,
        limit: float | Decimal,
        window: Literal["hour", "day", "month"] | None = None,
        timezone: str = "UTC",
        per: str | Sequence[str] = (),
        cost: Callable[..., Any] | None = None,
        when_exceeded: Literal["reject", "approval"] = "reject",
    ) -> None:
        super().__init__(name, per, cost)
        try:
            self.limit = as_cost(limit, name)
        except (TypeError, Refused):
            raise ValueError(f"Budget {name!r}: limit is a number that is not negative.") from None
        try:
            self.timezone = UTC if timezone == "UTC" else ZoneInfo(timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f'Budget {name!r}: {timezone!r} is not a time zone, such as "Europe/Oslo".') from None
        if window not in ("hour", "day", "month", None):
            raise ValueError(f'Budget {name!r}: window is "hour", "day", "month" or None.')
        if when_exceeded not in ("reject", "approval"):
            raise ValueError(f'Budget {name!r}: when_exceeded is "reject" or "approval".')
        self.window = window
        self.asks_approval = when_exceeded == "approval"

    def renews_at(self, now: float) -> float | None:
        """Returns the end of the window that `now` is in."""
        local = datetime.fromtimestamp(now, self.timezone).replace(minute=0, second=0, microsecond=0)
        if self.window == "hour":
            return local.timestamp() + 3600
        day = local.replace(hour=0, fold=0)
        if self.window == "day":
            return (day + timedelta(days=1)).timestamp()
        return (day.replace(day=1) + timedelta(days=32)).replace(day=1).timestamp() if self.window else None

    def __repr__(self) -> str:
        fields = f"limit={self.limit}, window={self.window!r}, timezone='{self.timezone}', per={self.per}"
        return f"Budget({self.name!r}, {fields}, cost={self.cost}, asks_approval={self.asks_approval})"
