"""The lists that people work through: approvals, outcomes in doubt, and pending calls. Every method blocks."""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

from toolfleet_contracts import NotFound
from toolfleet_workers.ledger import releases, worklists
from toolfleet_workers.ledger.audit import Found
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.ledger.worklists import Place
from toolfleet_workers.lifecycle import approval, resolving
from toolfleet_workers.lifecycle.matching import matches
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.queries import Queries
from toolfleet_workers.tools.registry import Registry

Name = Literal["approvals", "unknown", "contradicted", "undos", "pending"]

#: Counting reads each call, so it stops here.
MOST_COUNTED = 500


@dataclass(frozen=True, slots=True)
class Wanted:
    name: Name
    text: str = ""
    tool: str = ""
    tenant: str = ""
    #: For approvals: also those that wait for someone other than the caller.
    everyones: bool = False


class Worklist(NamedTuple):
    found: list[Found]
    #: The `after` of this page, which is None for the first, and that of the next page if there is one.
    after: str | None
    next: str | None


class Worklists:
    def __init__(self, database: Database, registry: Registry, caller: Caller) -> None:
        caller.require(Purpose.VIEW, Purpose.APPROVE)
        self._database = database
        self._registry = registry
        self._caller = caller
        self._queries = Queries(database, registry, caller)

    def count(self, wanted: Wanted) -> int:
        """Returns the length of a list, or `MOST_COUNTED + 1` if it is longer."""
        with self._database.direct() as tx:
            return sum(1 for _ in islice(self._scan(tx, wanted), MOST_COUNTED + 1))

    def page(self, wanted: Wanted, after: str | None, limit: int, keep: Collection[str] = ()) -> Worklist:
        """Lists calls, oldest first. If none follows `after`, it lists those that remain before it.

        keep: the refs of calls to show in their places although they may have left the list.
        """
        places = [_place(found) for found in self._find([after] if after else [])]
        with self._database.direct() as tx:
            found = list(islice(self._scan(tx, wanted, *places), limit + 1)) if places else []
            if not found:
                after, found = None, list(islice(self._scan(tx, wanted), limit + 1))
        next = found[limit - 1][0].ref(found[limit - 1][1]) if len(found) > limit else None
        listed = {turn.ref(call) for turn, call in found[:limit]}
        return Worklist(sorted(found[:limit] + self._find(set(keep) - listed), key=_place), after, next)

    def _find(self, refs: Collection[str]) -> list[Found]:
        found = []
        for ref in refs:
            with suppress(NotFound):  # it may have been deleted since
                found.append(self._queries.call(ref))
        return found

    def _scan(self, tx: Tx, wanted: Wanted, after: Place = (0, 0)) -> Iterator[Found]:
        if not self._registry.known.is_fresh(1):
            releases.refresh(tx, self._registry)
        tenants = self._caller.tenants
        if wanted.tenant:
            tenants = [wanted.tenant] if self._caller.covers(wanted.tenant) else []
        found = worklists.scan(tx, self._registry.name, wanted.name, tenants, after)
        return (pair for pair in found if self._belongs(wanted, *pair))

    def _belongs(self, wanted: Wanted, turn: TurnRecord, call: CallRecord) -> bool:
        if not self._caller.sees(turn) or wanted.tool.casefold() not in call.tool.casefold():
            return False
        if wanted.name == "approvals":
            belongs = not approval.has_expired(call, time.time())
            belongs = belongs and (wanted.everyones or self._queries.is_in_inbox(turn, call))
        else:
            belongs = wanted.name == "pending" or resolving.needs_resolving(call)
        return belongs and matches(turn, call, wanted.text)


def _place(found: Found) -> Place:
    return found[0].id, found[1].position
