"""One system on the benchmark's servers: a worker process and a producer process, warmed up and metered."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile

import psutil
import redis

from tests.support.processes import ROOT, environment, toolfleet
from tests.support.servers import PostgreSQL, Redis


def family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    """Return the CPU time of a process and its descendants, including those that have exited."""
    total = 0.0
    for process in family(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


class Bench:
    def __init__(
        self,
        system: str,
        postgresql: PostgreSQL,
        broker: Redis,
        many: bool = False,
        database_url: str = "",
        **variables: str,
    ):
        self._variables = variables
        self.system, self._postgresql, self._broker, self._many = system, postgresql, broker, many
        self.database_url = database_url or postgresql.new_database()

    def __enter__(self) -> "Bench":
        with redis.Redis.from_url(self._broker.url) as server:
            server.flushall()
        variables = {
            "BENCH_REDIS_URL": self._broker.url,
            "BENCH_DATABASE_URL": self.database_url,
            "TOOLFLEET_BROKER_URL": self._broker.url,
            "TOOLFLEET_DATABASE_URL": self.database_url,
            **self._variables,
        }
        if self.system == "toolfleet":
            toolfleet("migrate", **variables).check_returncode()
        options = {"cwd": ROOT, "env": environment(**variables), "text": True, "start_new_session": True}
        ask = f"from benchmarks.systems.on_{self.system} import worker; print(*worker({self._many}), sep='\\n')"
        command = subprocess.check_output([sys.executable, "-c", ask], **options).splitlines()
        with contextlib.ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile("w+"))
            self.worker = stack.enter_context(_running(command, stdout=subprocess.PIPE, stderr=self._log, **options))
            if self.system == "dbos":  # its client needs the tables that its worker makes
                self.worker.stdout.readline()
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            drive = [sys.executable, "-m", "benchmarks.drive", self.system]
            self.producer = stack.enter_context(_running(drive, **pipes, **options))
            self.measure(turns=300, width=1, wait=0)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stack.close()

    def measure(self, **workload: float | str) -> dict[str, float]:
        """Run a workload. Return the producer's measurements, and each part's CPU time in microseconds per call."""
        parts = {
            "producer": self.producer.pid,
            "worker": self.worker.pid,
            "postgresql": self._postgresql.process.pid,
            "redis": self._broker.process.pid,
        }
        before = {part: cpu_seconds(pid) for part, pid in parts.items()}
        print(json.dumps(workload), file=self.producer.stdin, flush=True)
        if not (line := self.producer.stdout.readline()):
            self._log.seek(0)
            raise SystemExit(f"{self.system} failed. Its worker said:\n{self._log.read()}")
        measured = json.loads(line)
        return measured | {
            part: 1e6 * (cpu_seconds(pid) - before[part]) / measured["calls"] for part, pid in parts.items()
        }


def peak_megabytes(pid: int) -> float:
    """Return the process's peak resident memory. This works only on Linux."""
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


@contextlib.contextmanager
def _running(command: list[str], **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
