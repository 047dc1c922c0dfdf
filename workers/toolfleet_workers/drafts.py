"""Drafts: turns that admission has checked, and that the ledger does not have yet."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from toolfleet_contracts import State, arguments
from toolfleet_contracts.codes import Problem, Refused
from toolfleet_contracts.input_limits import InputLimits
from toolfleet_contracts.messages import Submit
from toolfleet_workers.lifecycle.call_fields import Policy
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.tools import defaults
from toolfleet_workers.tools.catalog import Listing
from toolfleet_workers.tools.defaults import Frozen
from toolfleet_workers.tools.masking import MASK, NO_SECRETS, Secrets
from toolfleet_workers.tools.registry import Registry
from toolfleet_workers.tools.signatures import Arguments
from toolfleet_workers.tools.tool import Tool


@dataclass(slots=True)
class DraftCall:
    call_id: str
    name: str
    #: Empty if nothing may be kept from which its arguments could be guessed.
    digest: str
    policy: Policy
    tool: Tool[..., Any] | None = None
    #: In place of `tool`, if another team has its code and must admit it.
    listing: Listing | None = None
    loaded: Arguments | None = None
    #: What the audit trail may keep of the arguments, if not all of them.
    masked: str | None = None
    text: str | None = None
    secrets: Secrets = NO_SECRETS
    key: str | None = None
    may_need_approval: bool = False
    #: Whether it needs an approval whatever its tool's options say.
    must_ask: bool = False
    preview: str | None = None
    refusal: Problem | None = None

    def store(self, frozen: Frozen) -> None:
        """Set the arguments that the ledger is to keep."""
        self.text = frozen.text
        if frozen.paths:
            self.policy["defaults"] = frozen.paths
        if self.masked:
            self.masked = self.secrets.mask_arguments(json.loads(frozen.text))


@dataclass(slots=True)
class Draft:
    request: Submit
    identity: str
    fingerprint: str
    calls: list[DraftCall]
    #: How much of a transaction it takes up. See `weight.py` for the unit.
    weight: int
    #: For a page of a bulk call's items: that call's ref, the index of the first item, and why none may start.
    parent: str | None = None
    first_item: int | None = None
    stop: str | None = None
    #: The reply queue and request id of whoever waits for it.
    watcher: list[str] | None = None
    #: The position of its first call in the turn, if it is only a part of one.
    first_position: int = 0
    #: Whether no worker is known to have had it before, and its sender would outlive this one to send it again.
    is_first_copy: bool = False

    def record(self, registry: Registry, now: float) -> TurnRecord:
        """Builds the turn's record. It is a new one each time, since a transaction that fails is built again."""
        request, actor = self.request, self.request.actor
        who = (actor.tenant, request.conversation, request.turn, actor.id, sorted(actor.roles))
        turn = TurnRecord(self.identity, registry.name, *who, self.fingerprint, now)
        turn.merge, turn.dry_run, turn.format = request.merge, request.dry_run, request.format
        turn.reply_queue, turn.trace, turn.request_id = request.reply_queue, request.trace or None, request.id
        turn.parent, turn.first_item, turn.stop = self.parent, self.first_item, self.stop
        turn.revision, turn.weight, turn.known_actor = 1, self.weight, actor
        if request.metadata:
            turn.metadata = json.dumps(request.metadata)
        if request.deadline:
            turn.deadline_at = now + request.deadline
        if (listeners := registry.catalog.listeners) and not (self.parent or request.dry_run):
            turn.listeners = listeners
        if self.watcher:
            turn.watchers = [self.watcher]
        for position, draft in enumerate(self.calls):
            call = CallRecord(position, draft.call_id, draft.name, draft.digest, draft.policy.copy())
            call.arguments, call.masked, call.preview = draft.text, draft.masked, draft.preview
            call.priority = request.priority
            if tool := draft.tool or draft.listing:
                call.effect, call.queue = tool.options.effect, tool.options.queue
            if not call.digest:
                turn.fingerprint = ""
            turn.calls.append(call)
            turn.note(call, State.REQUESTED)
            if draft.refusal:
                turn.end(call, State.REJECTED, draft.refusal, now)
            elif draft.listing:
                turn.admitting = True
                turn.plan(call, Step.ADMIT, now)
            else:
                call.key, call.loaded = draft.key, draft.loaded
        return turn

    def is_resend_of(self, turn: TurnRecord, limits: InputLimits) -> bool:
        """Whether the ledger's turn of this name is this turn, as far as what is kept of it can tell."""
        if turn.fingerprint:
            return turn.fingerprint == self.fingerprint
        request = self.request
        if (turn.actor_id, turn.merge, len(turn.calls)) != (request.actor.id, request.merge, len(self.calls)):
            return False
        for stored, call, proposed in zip(turn.calls, self.calls, request.calls, strict=True):
            if (stored.tool, stored.policy.get("after")) != (call.name, call.policy.get("after")):
                return False
            try:
                sent = arguments.parse(proposed.arguments, limits)
            except Refused:
                sent = None
            if stored.arguments is None:
                same = turn.has_purged(stored) or sent is None or bool(call.refusal)
            elif stored.versions:  # an approver has changed them, so only its id is left to go by
                same = stored.call_id == call.call_id
            else:
                same = _fits(sent, defaults.as_sent(stored.arguments, stored.policy.get("defaults", ())))
            # Where arguments can no longer be compared, a new id is the sign of a new response.
            if not same or (stored.call_id != call.call_id and (turn.has_purged(stored) or not stored.digest)):
                return False
        return True


def _fits(sent: Any, stored: Any) -> bool:
    """A mask stands for any value. Admission drops some nulls and quotes, so they make no difference."""
    if isinstance(sent, str) != isinstance(stored, str) and not (isinstance(stored, str) and MASK in stored):
        with contextlib.suppress(ValueError):
            sent, stored = (arguments.json_value(each) if isinstance(each, str) else each for each in (sent, stored))
    if isinstance(sent, dict) and isinstance(stored, dict):
        return all(_fits(sent.get(name), stored.get(name)) for name in sent.keys() | stored.keys())
    if isinstance(sent, list) and isinstance(stored, list):
        return len(sent) == len(stored) and all(map(_fits, sent, stored))
    return bool(sent == stored or (isinstance(stored, str) and MASK in stored and sent is not None))
