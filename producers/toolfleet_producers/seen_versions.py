"""Which version of an edited call a yes is for, where the caller does not say."""

from collections.abc import Iterable

from toolfleet_contracts import Actor, CallView

_MOST_REMEMBERED = 10_000


class SeenVersions:
    """It is the version that this client last listed for that person, or else the last that it has seen at all."""

    def __init__(self) -> None:
        self._versions: dict[tuple[str, str | None], int] = {}

    def note(self, calls: Iterable[CallView], person: Actor | None = None) -> None:
        if len(self._versions) > _MOST_REMEMBERED:
            self._versions = {}
        for call in calls:
            if call.state == "pending_approval":
                self._versions[call.ref, person.id if person else None] = call.version

    def of(self, ref: str, person: Actor) -> int | None:
        return self._versions.get((ref, person.id), self._versions.get((ref, None)))
