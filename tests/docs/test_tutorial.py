"""The tutorial's commands, run in one shell on real servers, print what the tutorial shows."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.conftest import running
from tests.support.processes import ROOT, environment
from tests.support.servers import Redis

TUTORIAL_BROKER = "redis://localhost:6379/0"
END_OF_STEP = "-- end of step --"


def read_tutorial():
    """Its files by name, and its steps as [commands, expected output]. Blocks titled "once" install things."""
    files, steps = {}, []
    blocks = re.findall(
        r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', (ROOT / "docs/tutorial.md").read_text(), re.M | re.S
    )
    for language, title, text in blocks:
        if language == "python":
            files[title] = text
        elif language == "text":
            steps[-1][1] = text
        elif title != "once":
            steps.append([text, ""])
    return files, steps


def shows(output, expected):
    """Whether the output has the expected text, in any spacing. `…` stands for anything."""
    parts = (re.escape(" ".join(part.split())) for part in expected.split("…"))
    return re.search(".*?".join(parts), " ".join(output.split()))


def test_each_step_runs_and_prints_what_the_tutorial_shows(tmp_path, postgresql_server):
    files, steps = read_tutorial()
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    script = "".join(f"{commands}echo '{END_OF_STEP}'\n" for commands, _ in steps)
    assert re.findall(r"\w+://\S+", script) == [TUTORIAL_BROKER, "postgresql:///tutorial"]
    folders = [Path(sys.executable).parent, Path(postgresql_server.program("createdb")).parent, os.environ["PATH"]]
    variables = environment(
        PATH=os.pathsep.join(map(str, folders)), PGHOST="127.0.0.1", PGPORT=postgresql_server.port, PGUSER="postgres"
    )
    with running(Redis()) as redis, open(transcript := tmp_path / "transcript", "w") as file:
        command = ["bash", "-eu", "-c", script.replace(TUTORIAL_BROKER, redis.url)]
        shell = subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=file, stderr=file, start_new_session=True)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                shell.wait(150)
        finally:
            with contextlib.suppress(ProcessLookupError):  # after a failed step, its workers are still running
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.wait() == 0, "\n".join(path.read_text() for path in [transcript, *tmp_path.glob("*.log")])
    outputs = transcript.read_text().split(END_OF_STEP)[:-1]
    for (commands, expected), output in zip(steps, outputs, strict=True):
        assert shows(output, expected), f"{commands}\nprinted:\n{output}"
    assert (tmp_path / "payments.txt").read_text() == "A-1 40\nA-2 25\nA-3 420\n"
