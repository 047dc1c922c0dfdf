"""What is known of a fleet's tools without their code, so that teams can deploy apart.

Each worker publishes its release in the ledger. The catalog is the union of the releases that count.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel

from toolfleet_contracts import Actor, Effect, ToolSpec
from toolfleet_contracts.formats.property_names import PropertyNames
from toolfleet_workers.tools.batch import Batch
from toolfleet_workers.tools.options import Options
from toolfleet_workers.tools.tool import Tool

_NAMED = 10
#: What to tell the operator after naming a conflict.
ADVICE = "That is expected during a rolling deploy. Otherwise two teams have used one name, and one must change it."


class Listing(BaseModel):
    """A tool as other teams' workers, and commands without the application, know it."""

    spec: ToolSpec
    given_name: str
    queue: str
    #: An actor needs a role from each list.
    role_sets: list[list[str]]
    secrets: list[str]
    may_need_approval: bool
    approvers: list[str] | None
    batch_size: int | None
    has_cache: bool
    reads_results: bool
    #: The rate, burst, concurrency and `per` of each limit, by its name.
    limits: dict[str, dict[str, Any]]
    #: For a mounted tool: a digest that names its server, and the server's name for it.
    source: tuple[str, str] | None = None
    retention_days: float | None = None
    editable: bool | list[str] = False

    @classmethod
    def of(cls, tool: Tool[..., Any]) -> Self:
        options = tool.options
        retentions = (options.retention_days, tool.bulk.child.options.retention_days if tool.bulk else None)
        return cls(
            spec=tool.spec(),
            given_name=tool.given_name,
            queue=options.queue,
            role_sets=[sorted(roles) for roles in tool.role_sets + (tool.bulk.child.role_sets if tool.bulk else [])],
            secrets=sorted(tool.secrets),
            may_need_approval=options.may_need_approval,
            approvers=sorted(options.approvers) if options.approvers else None,
            batch_size=options.batch.size if options.batch else None,
            has_cache=options.cache is not None,
            reads_results=tool.reads_results,
            limits={limit.name: limit.described() for limit in options.limits},
            source=tool.source,
            retention_days=min(filter(None, retentions), default=None),
            editable=options.editable if isinstance(options.editable, bool) else sorted(options.editable),
        )

    def visible_to(self, actor: Actor) -> bool:
        return not any(map(actor.roles.isdisjoint, self.role_sets))

    @cached_property
    def options(self) -> Options:
        """Those of its options that matter where its code is not."""
        options = Options(
            effect=Effect(self.spec.effect),
            queue=self.queue,
            approval=self.may_need_approval,
            batch=Batch(self.batch_size) if self.batch_size else None,
        )
        # These are set without a check, since only a budget may ask for approval, and budgets are not listed.
        editable = self.editable if isinstance(self.editable, bool) else frozenset(self.editable)
        return options.model_copy(update={"approvers": frozenset(self.approvers or ()) or None, "editable": editable})

    @cached_property
    def property_names(self) -> PropertyNames:
        return PropertyNames(self.spec.parameters)


class Release(BaseModel):
    """What one version of one team's code has."""

    tools: list[Listing]
    #: The kinds of listener.
    listeners: list[str]


class Catalog:
    """It never changes once it is made.

    releases: oldest first, each with the names of its tools that count.
    listeners: the kinds of notice that these releases' listeners get.
    """

    def __init__(
        self, releases: Sequence[tuple[Release, Collection[str]]] = (), listeners: Collection[str] = ()
    ) -> None:
        self.listeners = sorted(listeners)
        listed = [tool for release, names in releases for tool in release.tools if tool.spec.name in names]
        #: By the names that models see. Where releases differ, the newest holds.
        self.tools = {tool.spec.name: tool for tool in listed}
        self._by_any_name = {tool.given_name: tool for tool in self.tools.values()} | self.tools
        self.has_cache = any(tool.has_cache for tool in listed)
        #: The built-in tools that read long results.
        self.readers = [tool for tool in self.tools.values() if tool.reads_results]
        #: The days for which payloads are kept, by tool. A reader's output is a copy of any other tool's.
        self.retention = {name: tool.retention_days for name, tool in self.tools.items() if tool.retention_days}
        if self.retention:
            self.retention |= {tool.spec.name: min(self.retention.values()) for tool in self.readers}
        queues, definitions, declarations = defaultdict(set), defaultdict(set), defaultdict(set)
        for tool in listed:
            if len(releases) > 1:
                declarations[tool.spec.name].add(tool.model_dump_json(exclude={"limits", "source"}))
            for name, definition in tool.limits.items():
                queues[name].add(tool.queue)
                definitions[f"the limit {name}"].add(repr(definition))
        self.limits_across_queues = frozenset(name for name, used in queues.items() if len(used) > 1)
        names = sorted(name for name, ways in (declarations | definitions).items() if len(ways) > 1)
        more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        #: Names the tools and limits that releases declare differently, if there are any.
        self.conflicts = f"{', '.join(names[:_NAMED])}{more}" if names else None

    def find(self, name: str) -> Listing | None:
        return self._by_any_name.get(name)


class KnownCatalog:
    """The catalog as this process last read it. Any thread may use it."""

    def __init__(self) -> None:
        self.current = Catalog()
        self.lock = threading.Lock()
        #: What `current` was made from, and the releases that have been loaded, by their digests.
        self.made_from: object = None
        self.releases: Mapping[str, Release] = {}
        self.read_at = -1e9
        #: This process's team, once its release is published.
        self.team = ""

    def is_fresh(self, seconds: float) -> bool:
        return time.monotonic() - self.read_at < seconds
