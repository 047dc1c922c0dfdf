"""What a lane's name means on this worker."""

from typing import Any, NamedTuple

from toolfleet_workers.lifecycle.records import CallRecord
from toolfleet_workers.lifecycle.steps import SUSPECT, Lane, Step
from toolfleet_workers.tools.limit import Limit, count_name
from toolfleet_workers.tools.registry import Registry
from toolfleet_workers.tools.tool import Tool

_STEPS = {step.value: step for step in Step}
#: The steps that enter the tool's own code upstream, and so come under its limits.
_LIMITED = (Step.RUN, Step.UNDO, Step.POLL, Step.CANCEL, Step.LIST_ITEMS)


class Route(NamedTuple):
    backlog: str
    queue: str
    tenant: str
    tool_name: str
    #: The tool, or None if this worker lacks it.
    tool: Tool[..., Any] | None
    step: Step
    suspect: bool
    #: The key of the batch that this lane's calls must be retried as.
    batch: str | None
    #: The limits under which all tenants share one count, each with that count's name.
    shared: tuple[tuple[Limit, str], ...]
    #: The limits that count calls apart, by tenant, actor or argument.
    scoped: tuple[Limit, ...]

    @classmethod
    def of(cls, registry: Registry, name: str) -> "Route":
        """`name` is a lane's, or a backlog's."""
        lane = Lane.parse(name)
        tool, step = registry.tools.get(lane.tool), _STEPS.get(lane.kind, Step.RUN)
        limits = list(map(registry.controls.as_changed, tool.options.limits)) if tool and step in _LIMITED else []
        shared = tuple((limit, count_name(lane.fleet, limit.name, "")) for limit in limits if not limit.per)
        scoped = tuple(limit for limit in limits if limit.per)
        suspect = lane.kind == SUSPECT
        batch = None if lane.kind in _STEPS or suspect else lane.kind
        return cls(lane.backlog, lane.queue, lane.tenant, lane.tool, tool, step, suspect, batch, shared, scoped)

    def limits_of(self, fleet: str, call: CallRecord) -> tuple[tuple[Limit, str], ...]:
        """Returns the call's limits, each with the name of its count. The shared ones come first."""
        if not self.scoped:
            return self.shared
        # A limit added since the call was admitted counts it with the rest of its tenant's.
        scopes = call.policy.get("scopes", {})
        return self.shared + tuple(
            (limit, count_name(fleet, limit.name, scopes.get(limit.name) or limit.scope_of_tenant(self.tenant)))
            for limit in self.scoped
        )

    @property
    def batch_size(self) -> int:
        batch = self.tool and self.tool.options.batch
        return batch.size if batch and self.step is Step.RUN and not self.suspect else 1
