"""The geometry of the overview's bar charts. Heights are percentages, so a chart fits any width."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from toolfleet_contracts import State
from toolfleet_workers.lifecycle.throughput import FAILURES, Series, Tally
from toolfleet_workers.service.overview import Activity

#: Round times in seconds, for the top of a chart of waits.
_ROUND_WAITS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 4, 10, 20, 60, 240, 600, 1200, 3600, 14400, 43200, 86400)
#: A bar that is not zero is at least this high, so that one failure shows beside a thousand.
_LEAST_HEIGHT = 1.5


class Piece(NamedTuple):
    name: str
    top: float
    height: float


class Column(NamedTuple):
    at: float
    #: One for each of the chart's names, or None where nothing was measured.
    values: Sequence[float | None]
    pieces: list[Piece]


class Chart(NamedTuple):
    names: Sequence[str]
    #: The value at the top edge.
    top: float
    columns: list[Column]
    is_time: bool = False


def ended(activity: Activity, series: Series) -> Chart:
    return _counts(activity, series, (State.SUCCEEDED, State.CANCELLED, *FAILURES))


def failures(activity: Activity, series: Series) -> Chart:
    return _counts(activity, series, FAILURES)


def waits(activity: Activity, series: Series) -> Chart:
    """The median is drawn in front of the 95th percentile."""
    names = ("median", "p95")
    rows = [(at, [tally.wait(0.5), tally.wait(0.95)]) for at, tally in _steps(activity, series)]
    longest = max(values[1] or 0 for _, values in rows)
    top = next((each for each in _ROUND_WAITS if each >= longest), 172800 * math.ceil(longest / 172800))
    columns = []
    for at, values in rows:
        heights = [(name, _height(value, top)) for name, value in zip(names, values, strict=True) if value is not None]
        columns.append(Column(at, values, [Piece(name, 100 - height, height) for name, height in reversed(heights)]))
    return Chart(names, top, columns, is_time=True)


def estimate(count: int, scale: float) -> int:
    """Scales up a count from a sample, to two digits, since more would claim a precision that it lacks."""
    return count if scale == 1 else int(float(f"{count * scale:.2g}"))


def _counts(activity: Activity, series: Series, names: Sequence[str]) -> Chart:
    rows = [
        (at, [estimate(tally.ended[name], activity.scale) for name in names]) for at, tally in _steps(activity, series)
    ]
    most = max(2, *(sum(values) for _, values in rows))
    unit = 10 ** math.floor(math.log10(most))
    top = next(unit * each for each in (1, 2, 4, 6, 8, 10) if unit * each >= most)
    columns = []
    for at, values in rows:
        pieces, edge = [], 100.0
        for name, value in zip(names, values, strict=True):
            if value:
                edge = max(edge - (height := _height(value, top)), 0)
                pieces.append(Piece(name, edge, height))
        columns.append(Column(at, values, pieces))
    return Chart(names, top, columns)


def _steps(activity: Activity, series: Series) -> list[tuple[float, Tally]]:
    return [(activity.start + n * activity.step, series.steps.get(n) or Tally()) for n in range(activity.steps)]


def _height(value: float, top: float) -> float:
    return max(100 * value / top, _LEAST_HEIGHT)
