"""A short run of the model. `python -m tests.model` runs it for longer."""

import subprocess
import sys

import pytest

from tests.support.processes import ROOT, environment


def play(*options):
    command = [sys.executable, "-m", "tests.model", *map(str, options)]
    return subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)


@pytest.mark.parametrize("first", range(0, 36, 12))
def test_every_result_is_true_whatever_features_and_mishaps_meet(first):
    played = play("--first", first, "--seeds", 12)
    assert played.returncode == 0, played.stdout + played.stderr
    assert all(
        kind in played.stdout for kind in ("succeeded duplicate", "succeeded done", "failed NOT_APPLIED", "erased")
    )
    assert "\n0 reads started before" not in played.stdout


@pytest.mark.parametrize(
    "seed", [41, 71], ids=["a dry run beside a late admission", "items counted beside a duplicate"]
)
def test_the_same_holds_in_rare_stories(seed):
    played = play("--first", seed, "--seeds", 1)
    assert played.returncode == 0, played.stdout + played.stderr


def test_the_same_holds_on_postgresql(postgresql_server):
    played = play("--first", 1000, "--seeds", 4, "--postgresql", postgresql_server.new_database())
    assert played.returncode == 0, played.stdout + played.stderr


@pytest.mark.parametrize(
    ("fault", "tools", "found"),
    [
        ("undone_counts_as_done", "keyed,plain", ("wrong about its undo", "which is not done", "complete without")),
        ("unknown_items_bar_nothing", "all_plain,anywhere", ("which is unknown",)),
        ("bulk_call_is_summed_up_once", "all_verified", ("does not follow its items", "items are unknown")),
    ],
)
def test_the_model_finds_a_fault_that_is_put_in(fault, tools, found):
    played = play("--seeds", 60, "--quiet", "--sabotage", fault, "--tools", tools)
    assert any(words in played.stdout for words in found), played.stdout + played.stderr
