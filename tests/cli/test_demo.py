"""`toolfleet demo`."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import termios
import zipfile

import pytest

from tests.support.processes import COMMAND, ROOT, environment


def test_the_demo_runs_from_a_wheel_with_no_server_and_ignores_the_environment(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True, capture_output=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    (empty := tmp_path / "empty").mkdir()
    variables = environment(PYTHONPATH=site, TOOLFLEET_DATABASE_URL="postgresql://127.0.0.1:1/none")
    where = [sys.executable, "-c", "import toolfleet_workers as w; print(w.__file__)"]
    assert str(site) in subprocess.check_output(where, env=variables, cwd=empty, text=True)
    done = subprocess.run([*COMMAND, "demo"], env=variables, cwd=empty, capture_output=True, text=True)
    assert (done.returncode, done.stderr, list(empty.iterdir())) == (0, "", [])
    refusals = ("TOOL_NOT_AVAILABLE", "FORBIDDEN", "INVALID_ARGUMENTS", "INCOMPLETE_CALL")
    for shown in ("scripted", *refusals, "replayed", "duplicate", "pending_approval", "partial", "2 attempts"):
        assert shown in done.stdout
    assert all(shown in done.stdout for shown in ('{"balance": 100}', "pending, PENDING", "Tuesday"))
    assert "the shop paid 3: A-100 39.90, A-101 420.00, A-102 24.00." in done.stdout


def demo_output(columns):
    """What a terminal of this width shows, without colours; or, for None, what a pipe gets."""
    variables = {name: value for name, value in environment(TERM="xterm").items() if name != "COLUMNS"}
    command = {"args": [*COMMAND, "demo"], "env": variables, "stdin": subprocess.DEVNULL}
    if columns is None:
        return subprocess.run(**command, capture_output=True, text=True, check=True).stdout
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    shown = b""
    with subprocess.Popen(**command, stdout=terminal, stderr=terminal), open(screen, "rb", buffering=0) as reader:
        os.close(terminal)
        with contextlib.suppress(OSError):  # how Linux reports that the other end has closed
            while chunk := reader.read(4096):
                shown += chunk
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", shown.decode())


@pytest.mark.parametrize("columns", [80, 120, None])
def test_the_output_fits_its_width_with_no_trailing_space_and_no_broken_word(columns):
    output, width = demo_output(columns), columns or 80
    lines = output.splitlines()
    assert width - 20 < max(map(len, lines)) <= width
    assert [line for line in lines if line != line.rstrip()] == []
    words = " ".join(output.split())
    assert '{"id": "A-100", "item": "Kettle", "total": "39.90", "status": "delivered"}' in words
    assert '{"id": "A-103", "item": "Mugs", "total": "18.00", "status": "shipped"}' in words
    assert lines[-1] == "By its own count, the shop paid 3: A-100 39.90, A-101 420.00, A-102 24.00."
