"""The demo, from a wheel that was built from the source distribution, outside the checkout."""

import subprocess
import sys
import zipfile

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
    assert "the shop paid 3: A-100 39.90, A-101 420.00, A-102 24.00." in done.stdout
