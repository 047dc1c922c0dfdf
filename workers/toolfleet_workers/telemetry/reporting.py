"""Whether a worker reports to Sentry. One that does not never imports the SDK."""

import atexit
import os
from typing import TYPE_CHECKING

from toolfleet_producers.tracing import application_sentry, stop_tracing
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.settings import Settings

if TYPE_CHECKING:
    from toolfleet_workers.telemetry.sentry import Sentry


class SentryReporting:
    def __init__(self, fleet: str, settings: Settings, observers: Observers, silent: bool = False) -> None:
        self._fleet = fleet
        self._settings = settings
        self._observers = observers
        self._silent = silent
        self._sentry: Sentry | None = None

    def attach(self) -> None:
        """Call this before the worker starts, and again after, since the lifespan may have initialised the SDK."""
        client = application_sentry()
        dsn = self._settings.sentry_dsn or os.environ.get("SENTRY_DSN")
        if (client or dsn) and not (self._silent or self._sentry):
            from toolfleet_workers.telemetry.sentry import Sentry

            self._sentry = Sentry(self._fleet, self._settings, None if client else dsn)
            self._observers.add(self._sentry)

    def close(self) -> None:
        if self._sentry:
            self._sentry.close()


def report_nothing() -> None:
    """Silences the application's Sentry in a command that only imports its fleet. Its events would hold secrets."""
    if client := application_sentry():
        stop_tracing()
        atexit.register(client.flush)  # for what the import reported; the SDK's own hook now finds no client
