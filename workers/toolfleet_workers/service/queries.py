"""The queries about turns and calls, each limited to what its caller may see. Every method blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from toolfleet_contracts import CallView, Item, NotAllowed, NotFound, Progress, State
from toolfleet_contracts.events import EventPage
from toolfleet_workers.ledger import audit, bulk, event_pages, releases, turns
from toolfleet_workers.ledger.audit import Entry, Filter, Found
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.lifecycle import approval
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.service import explaining, searching
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.tools.registry import Registry


class Page(NamedTuple):
    found: list[Found]
    #: The `after` of the next page, if there is one.
    next: str | None


def all_pages(page_after: Callable[[str | None], Page]) -> Iterator[Found]:
    """Yields the calls of every page of a listing, each once. `page_after` reads the page that follows a ref."""
    after, seen = None, set[str]()
    while True:
        page = page_after(after)
        yield from (found for found in page.found if found[0].ref(found[1]) not in seen)
        seen.update(turn.ref(call) for turn, call in page.found)
        if not (after := page.next):
            return


class Queries:
    def __init__(self, database: Database, registry: Registry, caller: Caller) -> None:
        self._database = database
        self._registry = registry
        self._caller = caller

    def turn(self, identity: str) -> TurnRecord:
        """Loads a turn. Its calls are read after its own row, so they may be newer than its outcome, but not older."""
        found = self._database.query(turns.load, self._registry.name, [identity])
        if not found or not self._caller.sees(found[0]):
            raise NotFound(f"There is no turn {identity}.")
        return found[0]

    def events(self, identity: str, after: str) -> tuple[TurnRecord, EventPage]:
        """Returns a turn without its calls, and its events that follow the id `after`."""
        with self._database.direct() as tx:
            found = event_pages.head(tx, self._registry.name, identity)
            if not found or not self._caller.sees(found[0]):
                raise NotFound(f"There is no turn {identity}.")
            return found[0], event_pages.page(tx, *found, after)

    def call(self, ref: str) -> Found:
        turn, call = self._database.query(turns.load_call, self._registry.name, ref)
        if not self._caller.sees(turn):
            raise turns.no_such_call(ref)
        return turn, call

    def view(self, turn: TurnRecord, call: CallRecord) -> CallView:
        """Returns a view of the call that says exactly why it waits, if it does."""
        view = view_of(turn, call)
        return self._database.query(explaining.view, self._registry, (turn, call)) if view.waiting else view

    def views(self, found: Sequence[Found]) -> list[CallView]:
        if not self._registry.known.is_fresh(1):  # a page that shows them also needs their tools' options
            self._database.query(releases.refresh, self._registry)
        return self._database.query(explaining.views, self._registry, found)

    def with_whole_output(self, turn: TurnRecord, call: CallRecord) -> CallView:
        """Returns a view of the call with as much of its output as the ledger keeps."""
        view = self.view(turn, call)
        if view.result and call.truncated:
            kept = self._database.query(
                turns.whole_output, call.duplicate_of or call.policy.get("cached_from") or view.ref
            )
            view.result.output_json, view.result.truncated = kept or (view.result.output_json, True)
        return view

    def history(self, turn: TurnRecord, call: CallRecord | None = None) -> list[Entry]:
        """Returns the audit trail of a turn, or of one of its calls."""
        entries = self._database.query(audit.history, turn)
        return [entry for entry in entries if call is None or entry.position == call.position]

    def bulk_call(self, ref: str) -> Found:
        """Returns the bulk call under which the items run. For a duplicate, that is its original."""
        turn, call = self.call(ref)
        if not call.policy.get("bulk"):
            raise NotAllowed(f"{ref} is not a bulk call that was admitted.")
        return self.call(call.duplicate_of) if call.duplicate_of else (turn, call)

    def progress(self, ref: str) -> Progress:
        turn, call = self.bulk_call(ref)
        (counted,) = self._database.query(bulk.progress, {turn.ref(call): call.items}).values()
        return counted

    def items(self, ref: str, state: State | None, start: int, limit: int) -> list[Item]:
        turn, call = self.bulk_call(ref)
        found = self._database.query(bulk.items, turn.ref(call), state, start, limit)
        return [Item(index=(page.first_item or 0) + item.position, call=view_of(page, item)) for page, item in found]

    def has_erased_failures(self, turn: TurnRecord, call: CallRecord) -> bool:
        """Whether the secret arguments of any failed item of this bulk call have been erased."""
        return self._database.query(bulk.has_erased_failures, turn.ref(call))

    def find(self, wanted: Filter, text: str, after: str | None, limit: int) -> searching.Results:
        """Searches all calls, at a bounded cost. A page may be short, or even empty, and still have a `next`."""
        return searching.find(self._database, self._registry.name, self._caller, wanted, text, after, limit)

    def search(self, wanted: Filter, after: str | None, limit: int) -> Page:
        """Lists calls in full pages, newest first. It is for filters that an index serves, such as a conversation."""
        return self._page(wanted, after, limit, False, lambda turn, _: self._caller.sees(turn))

    def inbox(self, after: str | None, limit: int, tenant: str | None = None) -> Page:
        """Lists the calls that the caller may approve, oldest first. A caller who only views gets all that wait."""
        return self._page(Filter(tenant=tenant, state=State.PENDING_APPROVAL), after, limit, True, self.is_in_inbox)

    def is_in_inbox(self, turn: TurnRecord, call: CallRecord) -> bool:
        """Whether a call that awaits approval is one for the caller."""
        only_views = Purpose.APPROVE not in self._caller.purposes
        is_done = approval.awaits_confirmation(call) or self._caller.id in call.policy.get("approvals", ())
        return not call.duplicate_of and (only_views or not (is_done or self.objection(turn, call)))

    def objection(self, turn: TurnRecord, call: CallRecord) -> str | None:
        """Returns why the caller may not approve, deny or resolve this call, or None if they may."""
        return self._caller.objection(self._registry, turn, call)

    def _page(
        self,
        wanted: Filter,
        after: str | None,
        limit: int,
        oldest_first: bool,
        keep: Callable[[TurnRecord, CallRecord], bool],
    ) -> Page:
        """If `after` leads nowhere, the listing starts again, so that it repeats calls rather than skips any."""
        caller, fleet = self._caller, self._registry.name
        caller.require(Purpose.VIEW, Purpose.APPROVE)
        with self._database.direct() as tx:
            if not self._registry.known.is_fresh(1):
                releases.refresh(tx, self._registry)
            # The call may have been deleted. Another tenant's is treated alike, or a page would tell that it exists.
            last = turns.load_calls(tx, [after]).get(after) if after else None
            if not (last and last[0].fleet == fleet and caller.covers(last[0].tenant)):
                after = None
            matches = audit.search(tx, fleet, replace(wanted, within=caller.tenants), after, oldest_first)
            found = list(islice((pair for pair in matches if keep(*pair)), limit + 1))
        if len(found) <= limit:
            return Page(found, None)
        turn, call = found[limit - 1]
        return Page(found[:limit], turn.ref(call))
