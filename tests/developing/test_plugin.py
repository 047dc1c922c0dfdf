"""The pytest plugin, in another project's test run."""

import re
import subprocess
import sys
import tomllib

from tests.support.processes import ROOT, environment

AROUND = """
import sys, threading

def test_unused_it_has_imported_nothing():
    ours = {name for name in sys.modules if name.startswith(("toolfleet", "sqlalchemy", "pydantic", "kombu"))}
    assert ours == {"toolfleet_workers", "toolfleet_workers.pytest_plugin"}

def test_the_manuals_sample(start_fleet):
    import test_shop
    test_shop.test_a_large_refund_lapses_unless_it_is_approved(start_fleet)
    assert "toolfleet-scheduler" in [thread.name for thread in threading.enumerate()]

def test_its_worker_has_stopped():
    assert "toolfleet-scheduler" not in [thread.name for thread in threading.enumerate()]
"""


def test_the_declared_plugin_runs_the_manuals_test_and_costs_others_nothing(tmp_path):
    (plugin,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"].values()
    for name, code in re.findall(r'```python title="(.+?)"\n(.*?)```', (ROOT / "docs/testing.md").read_text(), re.S):
        (tmp_path / name).write_text(code)
    (tmp_path / "test_around.py").write_text(AROUND)
    command = [sys.executable, "-m", "pytest", "-p", plugin, "test_around.py"]
    variables = environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert "3 passed" in done.stdout, done.stdout + done.stderr
