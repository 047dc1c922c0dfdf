"""Which releases' tools a fleet has.

A release counts in full while one of its workers lives. After that it counts for the tools that it keeps: those that no
newer release has taken over, that its team has not dropped, and that nobody has retired.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Published:
    digest: str
    #: The `team` setting, if it had one, and the application as `--app` named it.
    named: str | None
    app: str
    #: Whether it can keep tools. An embedded worker's cannot.
    lasting: bool
    #: The names of all of its tools, and of those that it keeps.
    tools: list[str]
    kept: list[str]
    #: The same for all releases of a team. It is empty for the fleet's first team.
    team: str = ""
    started_at: float = 0.0
    has_workers: bool = False

    @property
    def counted(self) -> list[str]:
        return self.tools if self.has_workers else self.kept

    def follows(self, earlier: "Published", built_in: Collection[str] = ()) -> bool:
        """Whether this is another release of the same team's code. Any team may have the `built_in` tools."""
        if self.named and earlier.named:
            return self.named == earlier.named
        mine, theirs = set(self.tools).difference(built_in), set(earlier.tools).difference(built_in)
        return bool(theirs and mine >= theirs) or (self.app == earlier.app and (mine == theirs or bool(mine & theirs)))


def team_of(new: Published, others: Sequence[Published], built_in: Collection[str] = ()) -> str:
    """Returns the team of a release that is not in the ledger yet. `others` are oldest first."""
    for other in reversed(others):
        if other.lasting and new.follows(other, built_in):
            return other.team
    is_first = not any(other.lasting and other.counted and not other.team for other in others)
    return "" if is_first or not new.lasting else new.digest[:8]


def take_over(new: Published, others: Collection[Published]) -> None:
    """Has a release keep its tools, in place of its team's other releases and of any that had the same names."""
    new.kept, taken = new.tools, set(new.tools)
    for other in others:
        other.kept = [] if other.team == new.team else [name for name in other.kept if name not in taken]


def was_displaced(mine: Published, others: Collection[Published]) -> bool:
    """Whether a live worker should take over again, as after a deploy that was rolled back."""
    colleagues = [other for other in others if other.lasting and other.team == mine.team]
    if not mine.lasting or any(other.has_workers for other in colleagues):
        return False
    kept = {*mine.kept, *(name for other in others for name in other.kept)}
    return any(other.kept for other in colleagues) or not kept.issuperset(mine.tools)
