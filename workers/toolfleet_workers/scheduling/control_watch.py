"""Acting on operators' changes: calls that were held by what has changed are looked at again."""

from toolfleet_workers.ledger import controls, parked
from toolfleet_workers.ledger.parked import Line, Wake
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import pausing
from toolfleet_workers.scheduling.lanes import Lanes
from toolfleet_workers.tools.controls import Control
from toolfleet_workers.tools.limit import count_name
from toolfleet_workers.tools.registry import Registry

_AT_ONCE = 1000
#: How often to look for calls that a lifted pause still holds, as when the worker that parked them has died.
_LOOK_AGAIN = 60.0


class ControlWatch:
    """Every worker does this, since any may have parked a call just before it heard of the change."""

    def __init__(self, registry: Registry, lanes: Lanes) -> None:
        self._registry = registry
        self._lanes = lanes
        self._version: int | None = None
        self._looked_at = 0.0
        self._limits: set[Control] = set()
        #: What is still to be woken: the names of pauses that are over, and lines of limits that have changed.
        self._lifted: list[str] = []
        self._lines: list[Line] = []

    def catch_up(self, tx: Tx, version: int, now: float) -> bool:
        """Does a bounded part of the work, and returns whether there was any."""
        fleet, tx.now = self._registry.name, now
        if version and (version != self._version or now > self._looked_at + _LOOK_AGAIN):
            controls.refresh(tx, self._registry, version)
            in_force = self._registry.controls.in_force.values()
            if version != self._version:
                self._lanes.start_afresh()
            held = {line.name for line in parked.lines_starting(tx, pausing.name_of(fleet))}
            self._lifted = sorted(held - {pausing.name_of(fleet, each) for each in in_force})
            limits = {each for each in in_force if each.kind == "limit"}
            for name in {each.subject for each in limits ^ self._limits}:
                self._lines += parked.lines_starting(tx, count_name(fleet, name, ""))
            self._version, self._limits, self._looked_at = version, limits, now
        if not (self._lifted or self._lines):
            return False
        if self._lifted and not parked.unpause(tx, self._lifted[-1], _AT_ONCE):
            self._lifted.pop()
        parked.wake(tx, fleet, dict.fromkeys(self._lines[:_AT_ONCE], Wake(now, 1)))
        del self._lines[:_AT_ONCE]
        return True
