"""Settling an unknown call. The command line shares this, so it needs none of the `serve` extra."""

from collections.abc import Callable
from typing import Any

from toolfleet_workers.fleet import Fleet
from toolfleet_workers.lifecycle import approval
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.outputs import encode

CallChange = Callable[[TurnRecord, CallRecord, float], None]


def resolution(fleet: Fleet, settings: Settings, by: str, happened: bool, output: Any, note: str) -> CallChange:
    """`output`, unless it is None, is what the model sees: masked and cut like a handler's."""

    def change(turn: TurnRecord, call: CallRecord, now: float) -> None:
        tool, most = fleet.find(call.tool), settings.max_shown_bytes
        shown = None if output is None else encode(output, tool.secrets if tool else frozenset(), most, most).shown
        approval.resolve(turn, call, by, happened, shown, note, now)

    return change
