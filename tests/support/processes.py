"""The `toolfleet` command in real processes."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.forking import Forked
from tests.support.servers import wait_until
from toolfleet_producers import Client

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "toolfleet_workers"]


def environment(**variables):
    """This process's environment without its toolfleet settings, and with these."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("TOOLFLEET_", "SENTRY_"))}
    return kept | {"PYTHONPATH": str(ROOT), "COLUMNS": "200"} | {name: str(value) for name, value in variables.items()}


def toolfleet(*arguments, cwd=None, stdin=None, **variables):
    with tempfile.TemporaryDirectory() as folder:
        given, printed, complained = streams = [Path(folder, name) for name in ("in", "out", "err")]
        given.write_text(stdin or "")
        process = _start(list(map(str, arguments)), variables, cwd, streams)
        try:
            return subprocess.CompletedProcess(arguments, process.wait(), printed.read_text(), complained.read_text())
        finally:
            process.kill()


def _start(arguments, variables, cwd, streams):
    if "PYTEST_CURRENT_TEST" in os.environ:  # a benchmark measures a process's memory, so it gets a new interpreter
        return Forked(arguments, environment(**variables), cwd, streams)
    with open(streams[0]) as stdin, open(streams[1], "ab") as stdout, open(streams[2], "ab") as stderr:
        files = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        return subprocess.Popen([*COMMAND, *arguments], env=environment(**variables), cwd=cwd, **files)


class Worker:
    def __init__(self, arguments, variables, log):
        self.log = log
        log.touch()
        self.process = _start(["worker", *arguments], variables, log.parent, [os.devnull, log, log])
        self.pid = self.process.pid

    @property
    def alive(self):
        return self.process.poll() is None

    def output(self):
        return self.log.read_text()

    def is_ready(self):
        assert self.alive, self.output()
        return "is ready" in self.output()

    def wait_ready(self):
        wait_until(self.is_ready, 60, "the worker to be ready")
        return self

    def signal(self, number):
        self.process.send_signal(number)

    def terminate(self, seconds=30):
        """The exit status after SIGTERM."""
        self.signal(signal.SIGTERM)
        return self.process.wait(seconds)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Deployment:
    """Workers and clients of one fleet. The app takes its name from FLEET, so that tests can share servers."""

    def __init__(self, folder, app, broker_url, database_url, name=None, **variables):
        self.folder = Path(folder)
        self.name = name or f"f{secrets.token_hex(4)}"
        self.broker_url = broker_url
        self.database_url = database_url
        self.variables = {
            "FLEET": self.name,
            "FOLDER": folder,
            "TOOLFLEET_APP": app,
            "TOOLFLEET_BROKER_URL": broker_url,
            "TOOLFLEET_DATABASE_URL": database_url,
            **variables,
        }
        self.workers = []
        self.clients = []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for client in self.clients:
            client.close()
        for worker in self.workers:
            worker.kill()

    def worker(self, *arguments, wait=True, **variables):
        worker = Worker(
            arguments, self.variables | variables, self.folder / f"worker-{self.name}-{len(self.workers)}.log"
        )
        self.workers.append(worker)
        return worker.wait_ready() if wait else worker

    def start(self, count, *arguments, **variables):
        started = [self.worker(*arguments, wait=False, **variables) for _ in range(count)]
        return [worker.wait_ready() for worker in started]

    def client(self, **settings):
        self.clients.append(Client(self.name, **{"broker_url": self.broker_url} | settings))
        return self.clients[-1]

    def cli(self, *arguments, **options):
        return toolfleet(*arguments, cwd=self.folder, **self.variables | options)
