"""How a fleet is doing, for the tenants that a caller may see. It reads a bounded number of rows and locks none."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from toolfleet_contracts.text import digest
from toolfleet_workers.ledger import activity, controls, limit_use, open_calls, releases
from toolfleet_workers.ledger.audit import Filter
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.status import Worker
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.lifecycle import throughput
from toolfleet_workers.lifecycle.approval import Forbidden
from toolfleet_workers.lifecycle.reports import moment
from toolfleet_workers.lifecycle.throughput import Series
from toolfleet_workers.service import backlog
from toolfleet_workers.service.backlog import Waiting
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.tools.catalog import Listing
from toolfleet_workers.tools.controls import Control
from toolfleet_workers.tools.registry import Registry

#: For someone with more tenants than this, the use of limits and budgets is read for one tenant at a time.
MOST_TENANTS = 100


class Activity(NamedTuple):
    start: float
    step: float
    steps: int
    every: Series
    by_tool: dict[str, Series]
    #: How many calls were read, and how many each of them stands for.
    read: int
    scale: float


class LimitInUse(NamedTuple):
    name: str
    rate: str | None
    concurrency: int | None
    per: list[str]
    is_changed: bool
    #: None if its counts are shared with tenants that are not shown, or cannot be told from theirs.
    slots: int | None
    held: int
    paused_until: float | None
    open_breakers: int


class BudgetInUse(NamedTuple):
    name: str
    counts: int
    used_up: int
    #: Of the count that is nearest to its cap.
    spent: Decimal
    cap: Decimal
    renews_at: float | None


@dataclass(frozen=True, slots=True)
class Overview:
    now: float
    #: Those that it is about, or None for all.
    tenants: Sequence[str] | None
    tools: list[str]
    activity: Activity
    waiting: list[Waiting]
    #: Whether more calls may wait than were counted.
    more_waiting: bool
    running: Counter[str]
    workers_up: int
    #: Empty unless it is about all tenants, since workers' loads are every tenant's.
    workers: list[Worker]
    limits: list[LimitInUse]
    budgets: list[BudgetInUse]
    #: Whether limits and budgets may have counts that were not read.
    more_counts: bool
    switches: list[Control]


def read(database: Database, registry: Registry, caller: Caller, tenant: str | None, step: int, steps: int) -> Overview:
    """The period has `steps` steps of `step` seconds, and ends with the one that is under way."""
    caller.require(Purpose.VIEW, Purpose.APPROVE, Purpose.OPERATE)
    if tenant and not caller.covers(tenant):
        raise Forbidden("This is not one of your tenants.")
    fleet, tenants = registry.name, [tenant] if tenant else caller.tenants
    scopes = None if tenants is None else [digest(each) for each in tenants if len(tenants) <= MOST_TENANTS]
    with database.direct() as tx:
        releases.refresh(tx, registry)
        now = open_calls.now(tx)
        start = (now // step - steps + 1) * step
        sample = activity.sample(tx, fleet, Filter(within=tenants, since=moment(start)))
        use = limit_use.read(tx, fleet, scopes)
        waiting, more_waiting = backlog.read(tx, registry, tenants, use)
        claimed, leases = open_calls.running(tx, fleet, tenants), limit_use.worker_rows(tx, fleet)
        in_force = controls.in_force(tx, fleet)
    tools = {name: Listing.of(tool) for name, tool in registry.tools.items()} | registry.catalog.tools
    # A model may have made up the name of a tool, and someone who only operates sees nothing that a model wrote.
    calls = (throughput.Call(row[0] if row[0] in tools else "", *row[1:]) for row in sample.calls)
    running, slots = Counter[str](), Counter[str]()
    for worker, tool, count, claims in claimed:
        running[tool] += count
        slots[worker] += claims
    workers = [_worker(row, slots[row.id], now) for row in leases]
    return Overview(
        now,
        tenants,
        sorted(tools),
        Activity(start, step, steps, *throughput.tallied(calls, start, step, now), len(sample.calls), sample.scale),
        waiting,
        more_waiting,
        running,
        sum(worker.state == "up" for worker in workers),
        workers if tenants is None else [],
        _limits(tools, in_force, use, waiting, scopes),
        [_budget(name, rows) for name, rows in sorted(use.accounts.items()) if rows],
        use.is_cut or scopes == [],
        [c for c in in_force if c.kind != "limit" and (tenants is None or not c.tenant or c.tenant in tenants)],
    )


def _worker(row: Any, slots: int, now: float) -> Worker:
    state = "lost" if row.expires_at <= now else "draining" if row.draining else "up"
    return Worker(row.name, row.queues, state, slots, row.concurrency, now - row.started_at)


def _limits(
    tools: dict[str, Listing],
    in_force: Sequence[Control],
    use: limit_use.Rows,
    waiting: list[Waiting],
    scopes: list[str] | None,
) -> list[LimitInUse]:
    changes = {each.subject: each for each in in_force if each.kind == "limit"}
    limits = []
    for name, limit in sorted({name: each for tool in tools.values() for name, each in tool.limits.items()}.items()):
        change = changes.get(name, Control("limit", name))
        is_known = scopes is None or (scopes and limit["per"] == ["tenant"])
        limits.append(
            LimitInUse(
                name,
                limit["rate"] and (change.rate or limit["rate"]),
                limit["concurrency"] and (change.concurrency or limit["concurrency"]),
                limit["per"],
                bool(change.rate or change.concurrency),
                len(use.slots.get(name, ())) if is_known else None,
                sum(each.calls for each in waiting if each.name == name and each.reason != "no_worker"),
                max((row.until for row in use.pauses.get(name, ())), default=None),
                len(use.open_breakers.get(name, ())),
            )
        )
    return limits


def _budget(name: str, rows: list[Any]) -> BudgetInUse:
    accounts = [(Decimal(row.spent), Decimal(row.cap), row.renews_at) for row in rows]
    fullest = min(accounts, key=lambda account: account[1] - account[0])
    return BudgetInUse(name, len(accounts), sum(spent >= cap for spent, cap, _ in accounts), *fullest)
