"""Starts the `toolfleet` command by forking a process that has done the slowest imports.

Those take over a second, and the tests start hundreds of commands. The tests of the tutorial, the demo, the chart and
start-up itself run a new interpreter.
"""

import atexit
import multiprocessing
import os
import signal
import subprocess
import sys

_context = multiprocessing.get_context("forkserver")
# A module that reads the environment as it loads, such as `cli.common`, must not be among these.
_IMPORTS = [
    "toolfleet_workers.worker", "toolfleet_workers.fleet", "toolfleet_workers.hosting.process", "alembic.command",
    "celery.worker.consumer", "celery.worker.components", "celery.app.amqp", "celery.app.control", "celery.app.events",
    "sqlalchemy.dialects.sqlite.pysqlite", "rich.console", "rich.table", "typer",
]  # fmt: skip
_context.set_forkserver_preload([__name__, *_IMPORTS])


def _run(arguments, environment, cwd, streams):
    for descriptor, path in enumerate(streams):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT if descriptor else os.O_RDONLY), descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = [cwd, *environment["PYTHONPATH"].split(os.pathsep)]
    sys.argv = ["toolfleet", *arguments]
    from toolfleet_workers.cli import main

    try:
        main()
    finally:
        atexit._run_exitfuncs()


class Forked:
    """What the tests use of `subprocess.Popen`. `streams` are the paths of its standard input, output and error."""

    def __init__(self, arguments, environment, cwd, streams):
        self._process = _context.Process(target=_run, args=(arguments, environment, str(cwd or os.getcwd()), streams))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("toolfleet", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
