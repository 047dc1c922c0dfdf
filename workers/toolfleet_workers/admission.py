"""Deciding whether each of a turn's calls may run. Every step fails closed.

`screen` does what needs no waiting. `consult` then asks the tool's hooks, outside any transaction.
Duplicates and approval need the ledger, and follow when the turn is recorded.
"""

import asyncio
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from toolfleet_contracts import Actor, Code, Effect, State, arguments
from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.codes import Problem, Refused
from toolfleet_contracts.identity import make_ref, turn_identity
from toolfleet_contracts.merge import Merge, run_order
from toolfleet_contracts.messages import Submit
from toolfleet_contracts.text import digest, storable
from toolfleet_workers.execution.hooks import Hooks
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.records import CallRecord, Terms, TurnRecord
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.masking import masked
from toolfleet_workers.tools.signatures import Arguments
from toolfleet_workers.tools.templates import canonical
from toolfleet_workers.tools.tool import Tool


@dataclass(slots=True)
class DraftCall:
    call_id: str
    name: str
    #: Of the arguments as sent.
    sent_digest: str
    terms: Terms
    tool: Tool[..., Any] | None = None
    loaded: Arguments | None = None
    #: What the audit trail may keep of the arguments, if not all of them.
    masked: str | None = None
    text: str | None = None
    digest: str = ""
    key: str | None = None
    preview: str | None = None
    refusal: Problem | None = None


@dataclass(slots=True)
class Draft:
    """A turn that has been judged and not yet recorded."""

    request: Submit
    identity: str
    fingerprint: str
    calls: list[DraftCall]
    #: Its share of a transaction, roughly in calls.
    weight: int
    #: For a page of a bulk call's items.
    parent: str | None = None
    first_item: int | None = None
    stop: str | None = None
    #: The reply queue and request id of whoever waits for it.
    watcher: list[str] | None = None

    def record(self, fleet: Fleet, now: float) -> TurnRecord:
        """A fresh record each time, since a transaction that fails is built again."""
        request, actor = self.request, self.request.actor
        who = (actor.tenant, request.conversation, request.turn, actor.id, sorted(actor.roles))
        turn = TurnRecord(self.identity, fleet.name, *who, self.fingerprint, now)
        turn.merge, turn.dry_run, turn.format = request.merge, request.dry_run, request.format
        turn.reply_queue, turn.trace, turn.request_id = request.reply_queue, request.trace or None, request.id
        turn.parent, turn.first_item, turn.stop = self.parent, self.first_item, self.stop
        turn.revision, turn.known_actor = 1, actor
        if request.deadline:
            turn.deadline_at = now + request.deadline
        if fleet.listeners and not (self.parent or request.dry_run):
            turn.listeners = list(fleet.listeners)
        if self.watcher:
            turn.watchers = [self.watcher]
        for position, draft in enumerate(self.calls):
            call = CallRecord(position, draft.call_id, draft.name, draft.digest or draft.sent_digest, draft.terms)
            call.arguments, call.masked, call.preview = draft.text, draft.masked, draft.preview
            if draft.tool:
                call.effect, call.queue = draft.tool.options.effect, draft.tool.options.queue
            turn.calls.append(call)
            turn.note(call, State.REQUESTED)
            if draft.refusal:
                turn.end(call, State.REJECTED, draft.refusal, now)
            else:
                call.key, call.loaded = draft.key, draft.loaded
        return turn


class Admission:
    def __init__(self, fleet: Fleet, settings: Settings, hooks: Hooks) -> None:
        self._fleet = fleet
        self._settings = settings
        self._hooks = hooks
        # Taken before a hook's timeout starts, so that a burst of turns cannot time its own hooks out.
        self._room = asyncio.Semaphore(2 * settings.concurrency)
        self._room_of_tenant: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def screen(self, request: Submit, covered: bool = False, page: bool = False) -> Draft:
        """Raises `InvalidRequest` for a turn that cannot be recorded at all.

        page: these are a bulk call's items. covered: it was approved, and that stands for them.
        """
        if not page:
            self._settings.check_turn(request.calls)
        merge = Merge.parse(request.merge)
        if any(after := [call.after for call in request.calls]):
            run_order(after)
        actor, calls, parts, weight = request.actor, [], [], 0
        for proposed in request.calls:
            calls.append(call := self._screen_call(request, proposed, merge, covered))
            parts.append(f"{proposed.name}/{call.sent_digest}/{call.terms.get('after', '')}")
            weight += 1 + len(call.text or "") // 8192
        identity = turn_identity(self._fleet.name, actor.tenant, request.conversation, request.turn, request.dry_run)
        return Draft(request, identity, digest(actor.id, request.merge, *parts), calls, weight)

    def has_questions(self, draft: Draft) -> bool:
        return any(map(_has_questions, draft.calls))

    async def consult(self, draft: Draft) -> None:
        asked = [(position, call) for position, call in enumerate(draft.calls) if _has_questions(call)]
        await asyncio.gather(*(self._consult_call(draft, position, call) for position, call in asked))

    def _screen_call(self, request: Submit, proposed: ProposedCall, merge: Merge, covered: bool) -> DraftCall:
        tool = self._fleet.find(proposed.name)
        parsed: dict[str, Any] | None
        try:
            parsed, refusal = arguments.parse(proposed.arguments, self._settings), None
            as_sent = arguments.canonical(parsed)
        except Refused as refused:
            parsed, refusal, as_sent = None, refused.problem, proposed.arguments
        terms: Terms = {"after": list(proposed.after)} if proposed.after else {}
        call = DraftCall(storable(proposed.id), storable(proposed.name, 256), digest(as_sent), terms)
        call.refusal = refusal
        if theirs := proposed.refusal:
            call.refusal = Problem(storable(theirs.code, 64), storable(theirs.message, 8000), theirs.next_step)
        if tool is None or not tool.visible_to(request.actor):
            if not (theirs and theirs.code == Code.INCOMPLETE_CALL):
                call.refusal = problems.not_available(call.name)
        else:
            call.tool, call.name = tool, tool.name
            if parsed is not None and not call.refusal:
                self._load(request, call, tool, proposed.arguments, parsed)
                call.refusal = call.refusal or _against(merge, request.merge, tool)
            if not call.refusal and not covered and tool.options.may_need_approval:
                call.terms["approval_ttl"] = tool.options.approval_ttl
                call.terms["approvers"] = sorted(tool.options.approvers or ())
        if parsed is not None:
            if call.refusal and (tool is None or tool.secrets):
                # Nothing says which fields of a misspelled tool or argument are secret.
                call.text = arguments.to_text(masked(parsed, parsed.keys()))
            else:
                call.text = call.loaded.text if call.loaded else arguments.to_text(parsed)
                if tool and tool.secrets:
                    call.masked = arguments.to_text(masked(parsed, tool.secrets))
        return call

    def _load(self, request: Submit, call: DraftCall, tool: Tool[..., Any], text: str, parsed: dict[str, Any]) -> None:
        try:
            call.loaded = loaded = tool.signature.load(text, parsed)
            call.terms |= _terms(self._fleet.name, tool, request.actor, loaded)
            if tool.options.effect is not Effect.READ:
                call.digest = digest(canonical(loaded.values))
                scope = (self._fleet.name, request.actor.tenant, tool.name)
                if tool.key:
                    call.key = digest(*scope, tool.key.identify(loaded.values, loaded.args))
                else:
                    call.key = digest(*scope, request.conversation, request.actor.id, call.digest)
        except Refused as refused:
            message = tool.safe_text(refused.problem.message, arguments.to_text(parsed), 8000)
            call.refusal = refused.problem._replace(message=message)
        except Exception as error:  # the tool's own validators, key or resource
            call.refusal = self._hooks.unchecked(error, "arguments", tool, "", request.actor.tenant)

    async def _consult_call(self, draft: Draft, position: int, call: DraftCall) -> None:
        tool, loaded, request = call.tool, call.loaded, draft.request
        assert tool is not None and loaded is not None
        ref = make_ref(draft.identity, position)
        ctx = Context(request.actor, self._hooks.deps, ref, conversation=request.conversation, dry_run=request.dry_run)
        share = self._room_of_tenant.setdefault(request.actor.tenant, asyncio.Semaphore(self._settings.concurrency))
        async with share, self._room:
            call.refusal = await self._hooks.refusal(tool, ("authorize",), ctx, loaded)
            if call.refusal or "approval_ttl" not in call.terms:
                return
            rule = tool.options.approval
            try:
                if callable(rule) and not tool.options.destructive:
                    # Only a plain "no" waives approval: a predicate that forgot to return does not.
                    needed = await self._hooks.call(rule, loaded.args)
                    if needed is not None and not needed:
                        del call.terms["approval_ttl"], call.terms["approvers"]
                        return
                if not tool.bulk and not request.dry_run:
                    call.preview = await self._hooks.preview(tool, ctx, loaded)
            except Exception as error:
                call.refusal = self._hooks.verdict(error, "approval", tool, ctx, loaded)


def _has_questions(call: DraftCall) -> bool:
    return bool(call.tool and not call.refusal and ("authorize" in call.tool.hooks or "approval_ttl" in call.terms))


def _against(merge: Merge, rule: str, tool: Tool[..., Any]) -> Problem | None:
    if tool.options.effect is Effect.READ:
        return None
    if merge.needed:
        return problems.against_merge(rule, "which takes only reads")
    if merge.atomic and "undo" not in tool.hooks:
        return problems.against_merge(rule, "and this tool cannot be undone")
    return None


def _terms(fleet: str, tool: Tool[..., Any], actor: Actor, loaded: Arguments) -> Terms:
    options = tool.options
    terms: Terms = {"retries": options.retries}
    if tool.resource:
        terms["resource"] = digest(fleet, actor.tenant, tool.resource.render(loaded.values, loaded.args))
    if options.limits and (narrow := [limit for limit in options.limits if limit.narrow]):
        terms["scopes"] = {limit.name: limit.scope_of_call(actor, loaded.values) for limit in narrow}
    if tool.key:
        terms["key_ttl"] = options.key_ttl
    if "read_back" in tool.hooks:
        terms["read_back"] = True
        if options.lands_within is not None:
            terms["lands_within"] = options.lands_within
    if tool.bulk:
        terms["bulk"] = True
    return terms
