"""A call with all that a person needs in order to decide on it, or to see what came of a decision."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from toolfleet_contracts import CallView, Code, State
from toolfleet_contracts.states import FINAL
from toolfleet_workers.ledger.audit import Entry, Found
from toolfleet_workers.lifecycle import approval, edits, resolving
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.server import exact_json
from toolfleet_workers.server.access import Access
from toolfleet_workers.server.console import showing, words
from toolfleet_workers.server.console.showing import Member
from toolfleet_workers.tools.masking import MASK

#: The audit events that give a call a result which a later one replaces.
_NOT_YET = frozenset({"held", "items_settled", State.PENDING_APPROVAL, State.PENDING})


@dataclass(frozen=True, slots=True)
class Card:
    turn: TurnRecord
    call: CallRecord
    view: CallView
    entries: Sequence[Entry]
    approvals_needed: int
    #: Why the person who is looking cannot decide on it.
    objection: str | None
    #: Whether its tool lets an approver change any argument, or else which.
    editable: bool | frozenset[str]

    @property
    def ref(self) -> str:
        return self.view.ref

    @property
    def awaits_approval(self) -> bool:
        return self.call.state is State.PENDING_APPROVAL and not approval.has_expired(self.call, time.time())

    @property
    def may_be_approved(self) -> bool:
        return self.awaits_approval and not (
            self.objection or self.call.duplicate_of or approval.awaits_confirmation(self.call)
        )

    @property
    def editable_arguments(self) -> dict[str, Any]:
        """The arguments that the reader may change now. One that holds a secret is left out, since it is not shown."""
        if not (self.editable and self.may_be_approved):
            return {}
        return {
            name: value
            for name, value in exact_json.loads(self.call.shown_arguments or "{}").items()
            if (self.editable is True or name in self.editable) and MASK not in exact_json.dumps(value)
        }

    @property
    def needs_resolving(self) -> bool:
        return resolving.needs_resolving(self.call)

    @property
    def may_still_take_effect(self) -> bool:
        return resolving.may_still_take_effect(self.call)

    @property
    def approvers(self) -> list[str]:
        """A call that needed only a confirmation records its own actor, who is no approver."""
        return [name for name in approval.approvers_of(self.call) if name != self.turn.actor_id]

    @property
    def idempotency_key(self) -> str | None:
        """The key that its handler was given. The calls of a batch share one."""
        if self.call.duplicate_of or not self.call.attempts or self.call.policy.get("bulk"):
            return None
        batches = [entry.detail["batch"] for entry in self.entries if "batch" in entry.detail]
        return self.call.batch or (batches[-1] if batches else self.ref)

    @property
    def had_earlier_result(self) -> bool:
        """Whether its trail shows a result other than its current one, which the model may have been given."""
        was_replaced = self.call.state in FINAL and any(entry.what in _NOT_YET for entry in self.entries)
        return was_replaced or "resolved" in self.call.policy or bool(self.call.contradicted)

    @property
    def editors(self) -> list[str]:
        return list(dict.fromkeys(entry.detail["by"] for entry in self.entries if entry.what == "edited"))

    @property
    def changes(self) -> list[tuple[str | None, Member | None, Member | None]]:
        """Each argument that approvers have changed: its name, what the model asked for, and what it is now."""
        if not (versions := edits.versions(self.call)):
            return []
        old, new = ({each.name: each for each in showing.members(text)} for text in (versions[0], versions[-1]))
        return [(name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)]

    @property
    def story(self) -> str:
        """Who has decided on it, and then what it waits for or what came of it."""
        call, waiting, now, said = self.call, self.view.waiting, time.time(), []
        if call.approver and call.policy.get("confirmed"):
            said.append("Confirmed by its own user.")
        if approvers := " and ".join(self.approvers):
            is_short = call.state is State.PENDING_APPROVAL or call.code == Code.APPROVAL_EXPIRED
            count = f": {len(self.approvers)} of the {self.approvals_needed} approvals needed" if is_short else ""
            said.append(f"Approved by {approvers}{count}.")
        if call.code == Code.APPROVAL_DENIED and call.approver:
            is_own = call.approver == self.turn.actor_id
            said.append("Declined by its own user." if is_own else f"Denied by {call.approver}.")
        if (resolved := call.policy.get("resolved")) and not (self.needs_resolving and not call.contradicted):
            said.append(f"Resolved by {resolved[0]}.")
        if waiting and call.state is not State.SUCCEEDED and not approval.has_expired(call, now):
            said.append(f"It waits {words.wait(waiting.reason, waiting.name)}.")
        else:
            said.append(words.outcome(call, now))
        return " ".join(said)


def cards(access: Access, found: Sequence[Found]) -> list[Card]:
    queries, registry = access.queries, access.backend.registry
    turns = {turn.identity: turn for turn, _ in found}
    history = cache(lambda identity: queries.history(turns[identity]))
    return [
        Card(
            turn,
            call,
            view,
            [entry for entry in history(turn.identity) if entry.position == call.position],
            approval.approvals_needed(call.policy, registry.options_of(call.tool)),
            queries.objection(turn, call),
            options.editable if (options := registry.options_of(call.tool)) else False,
        )
        for (turn, call), view in zip(found, queries.views(found), strict=True)
    ]
