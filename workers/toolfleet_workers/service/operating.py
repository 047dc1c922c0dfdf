"""What operators do without a deploy. Each change is audited, and workers act on it within a second."""

from collections.abc import Iterator
from typing import Any, Literal

from toolfleet_contracts import InvalidRequest, NotFound
from toolfleet_contracts.text import storable
from toolfleet_workers.ledger import budgets, controls, parked, releases, status, turns
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import calling_off, pausing
from toolfleet_workers.lifecycle.reports import moment
from toolfleet_workers.scheduling.operations import Change
from toolfleet_workers.scheduling.transaction import Transaction
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.commands import run_outside_worker
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.catalog import Listing
from toolfleet_workers.tools.controls import Control
from toolfleet_workers.tools.limit import interval_of
from toolfleet_workers.tools.registry import Registry

Switch = Literal["pause", "resume", "disable", "enable"]
Json = dict[str, Any]

#: How much of the turns one transaction cancels. Workers wait for its locks meanwhile.
_WEIGHT_AT_ONCE = 200
#: Workers wake the rest. These are for an autoscaler to see, in case there is no worker.
_WOKEN_AT_ONCE = 1000


class Operations:
    """Every method blocks."""

    def __init__(self, database: Database, registry: Registry, settings: Settings, caller: Caller) -> None:
        caller.require(Purpose.OPERATE)
        self._database = database
        self._registry = registry
        self._fleet = registry.name
        self._settings = settings
        self._caller = caller

    def switch(self, action: Switch, tool: str | None, tenant: str | None, actor: str | None, reason: str = "") -> None:
        """What is not named means all. To lift a switch, name exactly what it was set for."""
        self._caller.require_scope(tenant, actor)
        with self._database.transaction() as tx:
            in_force = {each[:4]: each for each in controls.in_force(tx, self._fleet)}
            is_set = any(tool == each.subject for each in in_force.values() if each.kind != "limit")
            tool = tool if is_set else self._tool_named(tx, tool)
            control = Control(
                "pause" if action in ("pause", "resume") else "disable", tool or "", tenant or "", actor or ""
            )
            old, detail = in_force.get(control[:4]), {"tool": tool, "tenant": tenant, "actor": actor}
            if action in ("pause", "disable"):
                if not old:
                    controls.put(tx, self._fleet, control._replace(operation=self._record(tx, action, reason, detail)))
                return
            if not old:
                raise NotFound(f"No such {control.kind} is in force. Name its tool, tenant and actor as it was set.")
            self._record(tx, action, reason, detail)
            controls.remove(tx, self._fleet, old)
            parked.unpause(tx, pausing.name_of(self._fleet, old), _WOKEN_AT_ONCE)

    def switches(self) -> list[Json]:
        found = self._database.query(controls.in_force, self._fleet)
        return [
            {
                "kind": each.kind,
                "tool": each.subject or None,
                "tenant": each.tenant or None,
                "actor": each.actor or None,
            }
            for each in found
            if each.kind != "limit" and (not each.tenant or self._caller.covers(each.tenant))
        ]

    def change_limit(self, name: str, rate: str | None, concurrency: int | None, reason: str = "") -> None:
        """With neither a rate nor a concurrency, the limit is again as its code defines it."""
        self._caller.require_scope(None, None)
        try:
            interval_of(rate or "1/s")
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
        with self._database.transaction() as tx:
            defined, old = self._limit_named(tx, name)
            for what, value in (("rate", rate), ("concurrency", concurrency)):
                if value and not defined[what]:
                    raise InvalidRequest(f"The limit {name} has no {what} to change. Adding one takes a deploy.")
            detail = {"limit": name, "rate": rate, "concurrency": concurrency}
            operation = self._record(tx, "change_limit" if rate or concurrency else "reset_limit", reason, detail)
            if rate or concurrency:
                rate, concurrency = rate or old.rate, concurrency or old.concurrency
            controls.put(tx, self._fleet, old._replace(operation=operation, rate=rate, concurrency=concurrency))

    def lift(self, name: str, reason: str = "") -> None:
        """Ends the pauses that an upstream has asked of a limit, and closes its breakers."""
        self._caller.require_scope(None, None)
        with self._database.transaction() as tx:
            _, old = self._limit_named(tx, name)
            controls.put(tx, self._fleet, old._replace(operation=self._record(tx, "lift", reason, {"limit": name})))
            controls.lift(tx, self._fleet, name)

    def limits(self) -> Json:
        """Returns each limit as it holds now with its use, and what has been spent of each budget."""
        self._caller.require_scope(None, None)
        with self._database.direct() as tx:
            tools, found, opened = self._tools(tx), status.read(tx, self._fleet), status.open_breakers(tx, self._fleet)
            changes = {each.subject: each for each in controls.in_force(tx, self._fleet) if each.kind == "limit"}
            limits = {}
            for name, limit in {name: each for tool in tools.values() for name, each in tool.limits.items()}.items():
                change = changes.get(name, Control("limit", name))
                changed = {
                    what: getattr(change, what)
                    for what in ("rate", "concurrency")
                    if getattr(change, what) and limit[what]
                }
                held = sum(found.held.get(each, 0) for each, tool in tools.items() if name in tool.limits)
                use = status.limit_use(tx, self._fleet, name)._asdict()
                limits[name] = (
                    limit | changed | use | {"changed": bool(changed), "held": held, "breakers_open": opened[name]}
                )
            return {
                "limits": limits,
                "budgets": {name: _summed(each) for name, each in budgets.use(tx, self._fleet).items()},
            }

    def history(self, count: int) -> list[Json]:
        self._caller.require_scope(None, None)
        found = self._database.query(controls.history, self._fleet, count)
        return [
            {"at": moment(each.at).isoformat(), "by": each.person, "action": each.action, **each.detail}
            for each in found
        ]

    def cancel_waiting(
        self,
        tool: str | None,
        tenant: str | None,
        actor: str | None,
        conversation: str | None,
        dry_run: bool,
        reason: str = "",
    ) -> int:
        """Cancels the calls that match and have not started. Returns how many there are."""
        self._caller.require_scope(tenant, actor or conversation)
        with self._database.direct() as tx:
            tool = self._tool_named(tx, tool)
            weights = status.open_turns(tx, self._fleet, tenant, actor, conversation)
        if not dry_run:
            with self._database.transaction() as tx:
                self._record(
                    tx, "cancel", reason, {"tool": tool, "tenant": tenant, "actor": actor, "conversation": conversation}
                )
        return sum((self._count if dry_run else self._cancel)(each, tool) for each in _in_parts(weights))

    def _count(self, identities: list[str], tool: str | None) -> int:
        return sum(
            len(calling_off.waiting(turn, tool)) for turn in self._database.query(turns.load, self._fleet, identities)
        )

    def _cancel(self, identities: list[str], tool: str | None) -> int:
        counts = []

        def change(transaction: Transaction) -> None:
            for turn in transaction.turns.values():
                counts.append(calling_off.call_off(turn, tool, self._caller.id, transaction.now))

        run_outside_worker(self._database, self._registry, self._settings, Change(identities, change, lambda _: None))
        return sum(counts)

    def _record(self, tx: Tx, action: str, reason: str, detail: Json) -> int:
        given = {name: value for name, value in (detail | {"reason": storable(reason, 2000)}).items() if value}
        return controls.record(tx, self._fleet, self._caller.id, action, given)

    def _tools(self, tx: Tx) -> dict[str, Listing]:
        releases.refresh(tx, self._registry)
        return {name: Listing.of(tool) for name, tool in self._registry.tools.items()} | self._registry.catalog.tools

    def _tool_named(self, tx: Tx, name: str | None) -> str | None:
        """A misspelled name must not look as if it had stopped something."""
        if name is None:
            return None
        releases.refresh(tx, self._registry)
        if tool := self._registry.find(name):
            return tool.name
        if listed := self._registry.catalog.find(name):
            return listed.spec.name
        raise NotFound(f"The fleet has no tool {name!r}.")

    def _limit_named(self, tx: Tx, name: str) -> tuple[Json, Control]:
        """Returns a limit's definition, and the change to it that is in force."""
        if not (defined := next((tool.limits[name] for tool in self._tools(tx).values() if name in tool.limits), None)):
            raise NotFound(f"The fleet has no limit {name!r}.")
        unchanged = Control("limit", name)
        return defined, next(
            (each for each in controls.in_force(tx, self._fleet) if each[:4] == unchanged[:4]), unchanged
        )


def _in_parts(weights: dict[str, int]) -> Iterator[list[str]]:
    part: list[str] = []
    total = 0
    for identity, weight in weights.items():
        if part and total + weight > _WEIGHT_AT_ONCE:
            yield part
            part, total = [], 0
        part.append(identity)
        total += weight
    yield part


def _summed(use: budgets.Use) -> Json:
    return {
        "limit": str(use.fullest.cap),
        "counts": use.counts,
        "spent": str(use.spent),
        "most_spent": str(use.fullest.spent),
        "used_up": use.used_up,
        "renews_at": use.fullest.renews_at and moment(use.fullest.renews_at).isoformat(),
    }
