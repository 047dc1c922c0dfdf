"""Whether a worker reports to Sentry. One that does not never imports the SDK."""

import atexit
import os
from typing import TYPE_CHECKING

from toolfleet_producers.tracing import application_sentry, stop_tracing
from toolfleet_workers.worker import Worker

if TYPE_CHECKING:
    from toolfleet_workers.telemetry.sentry import Sentry


class Reporting:
    def __init__(self, worker: Worker, silent: bool = False) -> None:
        self._worker = worker
        self._silent = silent
        self._sentry: Sentry | None = None

    def attach(self) -> None:
        """Call it before the engine starts, and again after: the lifespan may have initialised the SDK."""
        client = application_sentry()
        dsn = self._worker.settings.sentry_dsn or os.environ.get("SENTRY_DSN")
        if (client or dsn) and not (self._silent or self._sentry):
            from toolfleet_workers.telemetry.sentry import Sentry

            self._sentry = Sentry(self._worker.fleet.name, self._worker.settings, None if client else dsn)
            self._worker.observers.all.append(self._sentry)

    def close(self) -> None:
        if self._sentry:
            self._sentry.close()


def report_nothing() -> None:
    """For a command that imports an application only to learn of its fleet. Locals and requests hold secrets."""
    if client := application_sentry():
        stop_tracing()
        atexit.register(client.flush)  # for what the import reported; the SDK's own hook now finds no client
