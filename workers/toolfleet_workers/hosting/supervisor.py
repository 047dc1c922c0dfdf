"""Runs several worker processes as one: it replaces those that die or get stuck, and joins their probes and metrics."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.parser import text_string_to_metric_families

from toolfleet_workers.hosting.signals import shutdown_signals
from toolfleet_workers.hosting.supervised import Child
from toolfleet_workers.settings import Settings
from toolfleet_workers.telemetry.endpoints import serve

log = logging.getLogger("toolfleet")

_TICK = 0.1
#: A process that dies within this many seconds is replaced after a pause, which doubles up to as many.
_LONGEST_PAUSE = 30.0
#: A process is stuck once it has failed `/livez` so many times in a row, a third of a lease apart. It then gets
#: twice as long to drain, and is killed.
_FAILED_PROBES = 6


class Supervisor:
    """command: returns the command line of the process with this number."""

    def __init__(self, command: Callable[[int], Sequence[str]], count: int, settings: Settings) -> None:
        self._command, self._count, self._settings = command, count, settings
        self._children: dict[int, Child] = {}
        self._signals: list[int] = []
        self._has_been_ready = False

    def run(self) -> int:
        """Returns the exit status once every process has ended. A worker that cannot start ends them all."""
        for number in (signal.SIGINT, *shutdown_signals()):
            signal.signal(number, lambda got, _: self._signals.append(got))
        if (port := self._settings.http_port) is not None:
            metrics = CollectorRegistry()
            metrics.register(self)
            port = serve(self._settings.http_host, port, self, metrics)
            log.info("Probes and metrics are on port %d of %s.", port, self._settings.http_host)
        self._children = {number: Child(self._command(number)) for number in range(self._count)}
        threading.Thread(target=self._keep_probing, name="toolfleet-probes", daemon=True).start()
        status = self._keep_running()
        return self._stop() or status

    def why_not_alive(self) -> list[str]:
        """It replaces stuck processes itself, so restarting them all would mend nothing more."""
        return []

    def why_not_ready(self) -> list[str]:
        if self._signals:
            return ["draining"]
        answers = {number: answer or (False, "starting") for number, answer in self._ask_all("/readyz").items()}
        faults = [f"process {number}: {text.strip()}" for number, (is_ok, text) in answers.items() if not is_ok]
        return faults if answers else ["starting"]

    def collect(self) -> Iterator[Metric]:
        """Each process's samples get the label `process`, so they add up as those of separate workers do."""
        families: dict[str, Metric] = {}
        for number, answer in self._ask_all("/metrics").items():
            for family in text_string_to_metric_families(answer[1] if answer and answer[0] else ""):
                joined = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                joined.samples += [
                    each._replace(labels=each.labels | {"process": str(number)}) for each in family.samples
                ]
        return iter(families.values())

    def _keep_running(self) -> int:
        pauses, due = dict.fromkeys(self._children, 0.0), dict[int, float]()
        while not self._signals:
            time.sleep(_TICK)
            for number, child in list(self._children.items()):
                if (status := child.process.poll()) is None:
                    continue
                if status > 0 and not self._has_been_ready:
                    return status
                if number not in due:
                    is_quick = time.monotonic() - child.started_at < _LONGEST_PAUSE
                    pauses[number] = min(2 * pauses[number] or 0.5, _LONGEST_PAUSE) if is_quick else 0.0
                    due[number] = time.monotonic() + pauses[number]
                    log.warning("Worker process %d ended with status %d, and is replaced.", number, status)
                elif time.monotonic() >= due[number]:
                    del due[number]
                    child.close()
                    self._children[number] = Child(self._command(number))
        return 0

    def _keep_probing(self) -> None:
        while not self._has_been_ready:
            time.sleep(5 * _TICK)
            if not self.why_not_ready():
                self._has_been_ready = True
                log.info("All %d worker processes are ready.", self._count)
        failures: dict[Child, int] = {}
        while not self._signals:
            time.sleep(self._settings.lease_seconds / 3)
            children, before, failures = dict(self._children), failures, {}
            for number, answer in self._ask_all("/livez").items():
                child = children[number]
                # A draining worker passes its probe, so one that has been told to stop stays counted.
                if (answer and not answer[0]) or before.get(child, 0) >= _FAILED_PROBES:
                    failures[child] = before.get(child, 0) + 1
                if failures.get(child) == _FAILED_PROBES:
                    log.error("Worker process %d is stuck: %s.", number, answer and answer[1].strip())
                    child.process.terminate()
                elif failures.get(child) == 3 * _FAILED_PROBES:
                    child.process.kill()

    def _stop(self) -> int:
        """Has every process drain. As with one worker, a further Ctrl-C stops them at once."""
        self._signals[:] = self._signals or [signal.SIGTERM]
        running = [child.process for child in self._children.values() if child.process.poll() is None]
        for process in running:
            process.terminate()
        while any(process.poll() is None for process in running):
            time.sleep(_TICK)
            for process in running if signal.SIGINT in self._signals[1:] else ():
                process.kill()
        # One that is still importing dies of the signal, and has claimed nothing.
        statuses = [process.returncode for process in running if process.returncode != -signal.SIGTERM]
        return max([128 - status if status < 0 else status for status in statuses], default=0)

    def _ask_all(self, path: str) -> dict[int, tuple[bool, str] | None]:
        children = dict(self._children)
        with ThreadPoolExecutor(self._count) as threads:
            return dict(zip(children, threads.map(lambda child: child.get(path), children.values()), strict=True))
