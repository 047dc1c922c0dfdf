"""The manual's samples run, and what it names exists."""

import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, environment
from toolfleet_contracts import Code
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.options import Options, ToolOptions

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md"), *ROOT.glob("deploy/**/*.md")]
every_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))


def samples(page):
    return re.findall(r"^```python([^\n]*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", sorted(filter(samples, PAGES)), ids=lambda page: page.name)
def test_a_pages_samples_run_in_order(page, tmp_path):
    for title, code in samples(page):
        if name := re.search(r"\w+\.py", title):
            (tmp_path / name[0]).write_text(code)
        compile(code, page.name, "exec", flags=0x2000)  # top-level await is allowed in a sketch
    (script := tmp_path / "page.py").write_text(
        "\n".join(code for title, code in samples(page) if "title=" not in title)
    )
    offline = {"PYDANTIC_AI_NO_VERSION_CHECK": 1, "OPENAI_AGENTS_DISABLE_TRACING": 1, "LANGSMITH_TRACING": "false"}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment(**offline), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@every_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_setting_option_and_code_is_in_the_manual():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert Options.model_fields.keys() - {"budgets"} == ToolOptions.__annotations__.keys()
    assert [name for name in [*ToolOptions.__annotations__, *Code] if f"`{name}" not in manual] == []
    assert [
        name for name in Settings.model_fields if f"`{name}`" not in manual and f"_{name.upper()}" not in manual
    ] == []


def test_each_promise_names_tests_that_exist():
    named = re.findall(r"`(tests/[\w/]+\.py)(?:::(\w+))?`", (ROOT / "docs/guarantees.md").read_text())
    assert len(named) >= 6
    assert [(path, test) for path, test in named if f"def {test}" not in (ROOT / path).read_text()] == []
