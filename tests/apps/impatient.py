"""The counter's fleet, under a supervisor that waits only briefly for a probe."""

from tests.apps.counter import fleet as fleet
from toolfleet_workers.hosting import supervised

supervised._PROBE_SECONDS = 0.5
