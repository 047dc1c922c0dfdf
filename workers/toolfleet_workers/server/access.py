"""The ledger as one token may see and change it. The API and the console reach it only through here.

What belongs to another tenant looks as if it did not exist. Every method blocks.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request

from toolfleet_contracts import Actor, CallView, NotAllowed, NotFound, Progress, State
from toolfleet_producers import AsyncClient
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.ledger import audit, bulk, turns
from toolfleet_workers.ledger.audit import Entry, Filter, Found
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.tokens import Purpose, Token
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import advance, approval
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.scheduling.operations import Change, carry_out, on_call
from toolfleet_workers.server.problems import forbidden
from toolfleet_workers.server.resolving import CallChange, decision, resolution
from toolfleet_workers.settings import Settings


@dataclass(frozen=True, slots=True)
class Backend:
    fleet: Fleet
    settings: Settings
    database: Database
    client: AsyncClient


def backend_of(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


class Page(NamedTuple):
    found: list[Found]
    #: The `after` of the next page, if there is one.
    next: str | None


@dataclass(frozen=True, slots=True)
class Access:
    backend: Backend
    token: Token

    def require(self, *purposes: Purpose) -> None:
        if self.token.purpose not in purposes:
            raise forbidden(f"This takes a token to {' or '.join(purposes)}; this one is to {self.token.purpose}.")

    def client_for(self, actor: Actor) -> AsyncClient:
        self.require(Purpose.SUBMIT)
        if not self.token.covers(actor.tenant):
            raise forbidden(f"This token is not for the tenant {actor.tenant!r}.")
        return self.backend.client

    def turn(self, identity: str) -> TurnRecord:
        """Its calls are read after its own row, so they may be newer than its outcome, and never older."""
        with self.backend.database.direct() as tx:
            found = turns.load(tx, self._fleet, [identity])
        if not found or not self.token.covers(found[0].tenant):
            raise NotFound(f"There is no turn {identity}.")
        return found[0]

    def has_changed(self, turn: TurnRecord) -> bool:
        with self.backend.database.direct() as tx:
            return audit.revision(tx, turn) != turn.revision

    def call(self, ref: str) -> Found:
        with self.backend.database.direct() as tx:
            return self._call(tx, ref)

    def whole_call(self, ref: str) -> CallView:
        """With as much of its output as the ledger keeps."""
        with self.backend.database.direct() as tx:
            turn, call = self._call(tx, ref)
            view = view_of(turn, call)
            if view.result and call.truncated and (kept := turns.whole_output(tx, call.duplicate_of or ref)):
                view.result.output_json, view.result.truncated = kept
            return view

    def history(self, turn: TurnRecord) -> list[Entry]:
        with self.backend.database.direct() as tx:
            return audit.history(tx, turn)

    def progress(self, ref: str) -> Progress:
        with self.backend.database.direct() as tx:
            return bulk.progress(tx, *self._bulk(tx, ref))

    def items(self, ref: str, state: State | None, start: int, limit: int) -> list[Found]:
        with self.backend.database.direct() as tx:
            return bulk.items(tx, self._bulk(tx, ref)[0], state, start, limit)

    def search(self, wanted: Filter, after: str | None, limit: int) -> Page:
        """Newest first."""
        return self._page(wanted, after, limit, False, lambda turn, call: True)

    def unknown(self, after: str | None, limit: int) -> Page:
        """Oldest first, without duplicates and bulk calls, which follow their originals and their items."""
        return self._page(
            Filter(state=State.UNKNOWN), after, limit, True, lambda _, c: not (c.duplicate_of or c.frozen)
        )

    def inbox(self, after: str | None, limit: int) -> Page:
        """The calls that an approver may decide on. A viewer sees all that wait."""

        def keep(turn: TurnRecord, call: CallRecord) -> bool:
            return not call.duplicate_of and (self.token.purpose == Purpose.VIEW or not self.objection(turn, call))

        return self._page(Filter(state=State.PENDING_APPROVAL), after, limit, True, keep)

    def objection(self, turn: TurnRecord, call: CallRecord) -> str | None:
        """Why the token's holder may not approve, deny or resolve this call."""
        if self.token.purpose != Purpose.APPROVE:
            return "Your token is not for deciding."
        person = Actor(tenant=turn.tenant, id=self.token.holder, roles=frozenset(self.token.roles))
        return approval.objection(person, turn, call, self.backend.fleet.options_of(call.tool))

    def decide(self, ref: str, approve: bool, reason: str) -> CallView:
        return self._as_approver(
            ref, decision(self.backend.fleet, self.token.holder, self.token.roles, approve, reason)
        )

    def resolve(self, ref: str, happened: bool, output: Any, note: str) -> CallView:
        backend, token = self.backend, self.token
        change = resolution(backend.fleet, backend.settings, token.holder, token.roles, happened, output, note)
        return self._as_approver(ref, change)

    def cancel(self, identity: str) -> TurnRecord:
        self.require(Purpose.SUBMIT)
        if self.turn(identity).parent:
            raise NotAllowed("These are items of a bulk call; cancel the turn that holds that call.")
        change = Change(
            [identity],
            lambda round: advance.cancel(round.turns[identity], round.now),
            lambda round: round.turns[identity],
        )
        return carry_out(self.backend.database, self.backend.fleet, self.backend.settings, change)

    @property
    def _fleet(self) -> str:
        return self.backend.fleet.name

    def _as_approver(self, ref: str, change: CallChange) -> CallView:
        self.require(Purpose.APPROVE)

        def checked(turn: TurnRecord, call: CallRecord, now: float) -> None:
            if why := self.objection(turn, call):
                raise forbidden(why)
            change(turn, call, now)

        operation = on_call(ref, self.call(ref)[0].tenant, checked, lambda view: view)
        return carry_out(self.backend.database, self.backend.fleet, self.backend.settings, operation)

    def _call(self, tx: Tx, ref: str) -> Found:
        turn, call = turns.load_call(tx, self._fleet, ref)
        if not self.token.covers(turn.tenant):
            raise turns.no_such_call(ref)
        return turn, call

    def _bulk(self, tx: Tx, ref: str) -> tuple[str, int | None]:
        """The ref under which a bulk call's items run, and their number."""
        turn, call = self._call(tx, ref)
        if not call.policy.get("bulk"):
            raise NotAllowed(f"{ref} is not a bulk call that was admitted.")
        if call.duplicate_of:
            turn, call = self._call(tx, call.duplicate_of)
        return turn.ref(call), call.items

    def _page(
        self,
        wanted: Filter,
        after: str | None,
        limit: int,
        oldest_first: bool,
        keep: Callable[[TurnRecord, CallRecord], bool],
    ) -> Page:
        self.require(Purpose.VIEW, Purpose.APPROVE)
        with self.backend.database.direct() as tx:
            if after:
                self._call(tx, after)  # or the page would tell whether another tenant has such a call
            matches: Iterable[Found] = audit.search(
                tx, self._fleet, replace(wanted, within=self.token.tenants), after, oldest_first
            )
            found = list(islice((pair for pair in matches if keep(*pair)), limit + 1))
        if len(found) <= limit:
            return Page(found, None)
        turn, call = found[limit - 1]
        return Page(found[:limit], turn.ref(call))


async def _granted(request: Request) -> Access:
    access: Access = request.state.access
    return access


#: For a route whose class has checked the token or the session.
Granted = Annotated[Access, Depends(_granted)]
