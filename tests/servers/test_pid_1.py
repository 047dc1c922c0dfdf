"""In a container the command is PID 1, which gets only the signals that it handles."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import environment
from tests.support.servers import wait_until

UNSHARE = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
#: Runs the command, and stops for good in its first import of anything but toolfleet and the standard library.
HELD_IN_ITS_IMPORTS = """
import os, runpy, sys, time

def hold(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] not in {*sys.stdlib_module_names, "toolfleet_workers"}:
        open(f"held-as-{os.getpid()}", "w").close()
        while True:
            time.sleep(0.05)

sys.addaudithook(hold)
runpy.run_module("toolfleet_workers", run_name="__main__")
"""


@pytest.fixture(scope="module")
def unshare():
    for command in (UNSHARE[:1] + UNSHARE[3:], UNSHARE):
        if sys.platform == "linux" and subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return command
    return (pytest.fail if os.environ.get("CI") else pytest.skip)("this needs a PID namespace, from `unshare`")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_the_imports_ends_the_command(unshare, tmp_path, number):
    command = [*unshare, sys.executable, "-c", HELD_IN_ITS_IMPORTS, "worker"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment()) as parent:
        try:
            wait_until((tmp_path / "held-as-1").exists)
            (child,) = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
            os.kill(int(child), number)
            assert parent.wait(30) == 128 + number
        finally:
            parent.kill()
