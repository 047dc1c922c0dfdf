"""Which tools stay listed as teams deploy."""

import itertools

from toolfleet_workers.lifecycle import teams
from toolfleet_workers.lifecycle.teams import Published


class Ledger:
    def __init__(self):
        self.releases, self._ids = [], itertools.count()

    def deploy(self, app, tools, named=None, lasting=True):
        new = Published(f"r{next(self._ids)}", named, app, lasting, list(tools), [])
        new.team = teams.team_of(new, self.releases)
        if lasting:
            teams.take_over(new, self.releases)
        self.releases.append(new)
        return new

    @property
    def listed(self):
        return "".join(sorted({name for release in self.releases for name in release.counted}))


def test_a_deploy_drops_only_its_own_teams_tools():
    ledger = Ledger()
    first, other = ledger.deploy("app", "ab"), ledger.deploy("app", "xy")
    first.has_workers = True
    second = ledger.deploy("app", "bc")
    assert (ledger.listed, second.team == first.team != other.team) == ("abcxy", True)
    first.has_workers = False
    assert ledger.listed == "bcxy"


def test_an_application_may_move_or_be_split():
    ledger = Ledger()
    ledger.deploy("old", "abc")
    assert ledger.deploy("moved", "abc").team == ""
    ledger.deploy("billing", "ab"), ledger.deploy("shipping", "c")
    ledger.deploy("billing", "a")
    assert ledger.listed == "ac"


def test_names_tell_teams_apart_that_share_an_application_name_and_a_tool():
    ledger = Ledger()
    ledger.deploy("app", "as", named="one"), ledger.deploy("app", "bs", named="two")
    assert ledger.listed == "abs"
    ledger.deploy("other", "z", named="one")
    assert ledger.listed == "bsz"


def test_an_embedded_worker_leaves_no_trace():
    ledger = Ledger()
    ledger.deploy("billing", "a"), ledger.deploy("shipping", "b", lasting=False)
    assert ledger.listed == "a"
    ledger.deploy("shipping", "b")
    assert ledger.listed == "ab"


def test_the_release_that_is_left_running_takes_over_again():
    ledger = Ledger()
    old, new = ledger.deploy("app", "ab"), ledger.deploy("app", "a")
    old.has_workers = new.has_workers = True
    assert not teams.was_displaced(old, [new]) and not teams.was_displaced(new, [old])
    new.has_workers = False
    assert teams.was_displaced(old, [new])
