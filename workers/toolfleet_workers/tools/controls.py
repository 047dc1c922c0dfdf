"""What operators have set without a deploy: switches, and changes to limits."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from toolfleet_contracts import Actor
from toolfleet_workers.tools.limit import Limit

Kind = Literal["pause", "disable", "limit"]


class Control(NamedTuple):
    kind: Kind
    #: The name of a tool or a limit. Like the tenant and the actor, it is empty to mean all.
    subject: str
    tenant: str = ""
    actor: str = ""
    #: The id of the operation that set it.
    operation: int = 0
    rate: str | None = None
    concurrency: int | None = None


class Controls:
    """The controls as last read. Any thread may use them, and in a worker only the scheduler replaces them."""

    def __init__(self) -> None:
        #: The id of the newest operation that they include.
        self.version = 0
        self.in_force: Mapping[tuple[str, ...], Control] = {}

    def replace(self, version: int, controls: Iterable[Control]) -> None:
        self.in_force, self.version = {control[:4]: control for control in controls}, version

    def disables(self, tool: str, actor: Actor) -> bool:
        return bool(self.in_force and self._switch("disable", tool, actor))

    def pausing(self, tool: str, actor: Actor) -> Control | None:
        return self._switch("pause", tool, actor)

    def pauses_all_of(self, tool: str, tenant: str) -> bool:
        """Whether a pause holds for every actor of the tenant."""
        return any(("pause", subject, who, "") in self.in_force for subject in ("", tool) for who in ("", tenant))

    def as_changed(self, limit: Limit) -> Limit:
        change = self.in_force.get(("limit", limit.name, "", ""))
        return limit.changed(change.rate, change.concurrency) if change else limit

    def _switch(self, kind: Kind, tool: str, actor: Actor) -> Control | None:
        for subject in ("", tool):
            for who in (("", ""), (actor.tenant, ""), (actor.tenant, actor.id)):
                if found := self.in_force.get((kind, subject, *who)):
                    return found
        return None
