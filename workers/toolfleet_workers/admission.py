"""Deciding whether each of a turn's calls may run. Every step fails closed.

`validate` makes the checks that need no waiting. `run_hooks` then calls the tool's hooks, outside any transaction.
Duplicates and approval need the ledger, and follow when the turn is recorded.
"""

import asyncio
import copy
from functools import partial
from typing import Any, NamedTuple, Protocol

from toolfleet_contracts import Code, Effect, arguments
from toolfleet_contracts.budget import Budget, OutOfTime
from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.codes import Problem, Refused
from toolfleet_contracts.identity import make_ref, turn_identity
from toolfleet_contracts.merge import Merge, run_order
from toolfleet_contracts.messages import Submit
from toolfleet_contracts.schemas import too_costly
from toolfleet_contracts.text import digest, storable
from toolfleet_workers.drafts import Draft, DraftCall
from toolfleet_workers.hooks.loop import Loop
from toolfleet_workers.hooks.room import Room
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.hooks.threads import contained
from toolfleet_workers.lifecycle import admitting, digests, policies, problems
from toolfleet_workers.lifecycle.attempts import Verdict
from toolfleet_workers.lifecycle.call_fields import Policy
from toolfleet_workers.observer import Place
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools import defaults, keys
from toolfleet_workers.tools.catalog import Listing
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.defaults import Frozen
from toolfleet_workers.tools.masking import Secrets
from toolfleet_workers.tools.registry import Registry
from toolfleet_workers.tools.tool import Tool
from toolfleet_workers.validation import Validation
from toolfleet_workers.weight import weight


class Inherited(NamedTuple):
    """What a bulk call's items take from it."""

    policy: Policy
    secrets: Secrets


class Peers(Protocol):
    """What the worker's lease knows of the other workers."""

    @property
    def peers_publish(self) -> bool: ...
    @property
    def is_known_to_all(self) -> bool: ...


class Admission:
    def __init__(
        self, registry: Registry, settings: Settings, hooks: Hooks, peers: Peers, keyed: digests.Keyed | None = None
    ) -> None:
        self._keyed = keyed
        self._peers = peers
        self._registry = registry
        self.settings = settings
        self._hooks = hooks
        self.validation = Validation(registry, hooks)

    def validate(self, request: Submit, inherited: Inherited | None = None) -> Draft:
        """Checks each call's tool and arguments. Raises `InvalidRequest` for a turn that cannot be recorded at all.

        inherited: given only for a page of a bulk call's items.
        """
        if not inherited:
            self.settings.check_turn(request.calls)
        Merge.parse(request.merge)
        if any(after := [call.after for call in request.calls]):
            run_order(after)
        calls: list[DraftCall] = []
        actor, parts, size = request.actor, [], 0
        budget, as_read = Budget(), {}
        for proposed in request.calls:
            budget.next_call(len(proposed.arguments))
            call, sent_digest, text = self._validate_call(request, proposed, inherited, budget)
            if text is not proposed.arguments:
                as_read[len(calls)] = proposed.model_copy(update={"arguments": text})
            calls.append(call)
            parts.append(f"{proposed.name}/{sent_digest}/{call.policy.get('after', '')}")
            size += len(call.text or "")
        if as_read:  # a turn that is sent again may be compared with the stored values
            request = request.model_copy(update={"calls": [as_read.get(*each) for each in enumerate(request.calls)]})
        identity = turn_identity(self._registry.name, actor.tenant, request.conversation, request.turn, request.dry_run)
        fingerprint = digest(actor.id, request.merge, *parts)
        if keyed := self._keyed:
            fingerprint = keyed(fingerprint)
            for call in calls:
                digests.key_all(call, keyed)
        return Draft(request, identity, fingerprint, calls, weight(len(calls), size))

    def listing_of(self, name: str) -> Listing | None:
        """Returns a tool that this worker lacks, if its calls can be left for another worker to admit."""
        return self._registry.catalog.find(name) if self._peers.peers_publish else None

    def needs_hooks(self, draft: Draft) -> bool:
        return any(map(_needs_hooks, draft.calls))

    def loop_for(self, draft: Draft) -> Loop:
        """Returns the loop on which `run_hooks` is best run: the tool loop only if it would need that anyway."""
        for call in draft.calls:
            tool = call.tool
            if tool and (
                any(hook.needs_tool_loop for hook in tool.hooks.get("authorize", ()))
                or any(rule.is_async for rule in tool.rules.values())
            ):
                return self._hooks.tool_loop
        return self._hooks.worker_loop

    async def run_hooks(self, draft: Draft) -> None:
        """Runs the calls' hooks side by side. A call gets a task only once there is room for it."""
        asked = [(position, call) for position, call in enumerate(draft.calls) if _needs_hooks(call)]
        room, tenant, loop = self._hooks.room(), draft.request.actor.tenant, self._hooks.this_loop()
        if len(asked) == 1:
            entered_at = await room.enter(tenant)
            try:
                return await self._run_hooks_of(draft, *asked[0])
            finally:
                room.leave(tenant, entered_at)
        tasks = []
        try:
            for position, call in asked:
                leave = partial(_leave, room, tenant, await room.enter(tenant))
                tasks.append(task := loop.spawn(self._run_hooks_of(draft, position, call)))
                task.add_done_callback(leave)
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def verdict(self, request: Submit, position: int, needs_approval: bool = False) -> Verdict:
        """Admits the request's one call, which the ledger already has at this position of its turn."""
        validation = self.validation
        draft = validation.at_once(request, self.validate) or await validation.in_thread(request, self.validate)
        (call,), draft.first_position = draft.calls, position
        call.must_ask = needs_approval
        call.may_need_approval |= needs_approval
        await self.run_hooks(draft)
        effect = call.tool.options.effect if call.tool else Effect.READ
        return Verdict(call.digest, call.policy, call.key, call.text, call.masked, call.preview, effect, call.refusal)

    def _validate_call(
        self, request: Submit, proposed: ProposedCall, inherited: Inherited | None, budget: Budget
    ) -> tuple[DraftCall, str, str]:
        """Returns the checked call, the digest of its arguments as they were sent, and their text as they were read."""
        tool = self._registry.find(proposed.name)
        listing = None if tool else self.listing_of(proposed.name)
        if (known := tool or listing) and known.property_names:  # first, because secrets are masked by their real names
            proposed.arguments = known.property_names.restored(proposed.arguments)
        text = proposed.arguments
        parsed: dict[str, Any] | None
        try:
            parsed, refusal = arguments.parse(proposed.arguments, self.settings), None
            sent_digest = digest(arguments.canonical(parsed))
        except Refused as refused:
            parsed, refusal, sent_digest = None, refused.problem, digest(proposed.arguments)
        policy: Policy = {"after": list(proposed.after)} if proposed.after else {}
        call = DraftCall(storable(proposed.id), storable(proposed.name, 256), sent_digest, policy)
        call.refusal = refusal
        if theirs := proposed.refusal:
            call.refusal = Problem(storable(theirs.code, 64), storable(theirs.message, 8000), theirs.next_step)
        is_off = self._registry.controls.disables(
            tool.name if tool else listing.spec.name if listing else "", request.actor
        )
        if listing and listing.visible_to(request.actor) and not is_off:
            call.listing, call.name = listing, listing.spec.name
            if parsed is not None and not call.refusal:
                call.text = arguments.without_quotes(text) if parsed else "{}"
                call.masked = _all_masked(parsed) if listing.secrets else None
                return call, sent_digest, text
        elif tool is None or is_off or not tool.visible_to(request.actor):
            if not (theirs and theirs.code == Code.INCOMPLETE_CALL):
                call.refusal = problems.not_available(call.name, self._registry.nearest(call.name, request.actor))
        else:
            call.tool, call.name = tool, tool.name
            if inherited:
                call.policy |= inherited.policy
            if parsed is not None and not call.refusal:
                text = self._load(request, call, tool, text, parsed, inherited, budget)
                call.refusal = call.refusal or admitting.merge_refusal(
                    request.merge, tool.options.effect, "undo" in tool.hooks
                )
            call.may_need_approval = tool.options.may_need_approval and not call.policy.get("covered")
        if known and (days := self._registry.catalog.retention.get(tool.name if tool else call.name)):
            call.policy["retention_days"] = days
        if call.refusal and inherited and parsed and not call.masked:
            call.masked = inherited.secrets.mask_arguments(parsed)
        if call.refusal and (tool is None or tool.secrets or call.masked):
            call.text = None if parsed is None else _all_masked(parsed)
            call.masked, call.digest = None, ""
        elif parsed is not None:
            call.store(Frozen(call.loaded.text if call.loaded else arguments.to_text(parsed), []))
            if tool and call.loaded and tool.signature.has_factories and tool.options.effect is not Effect.READ:
                call.store(defaults.freeze(tool.signature, call.loaded, tool.secrets, only_generated=True))
        return call, sent_digest, text

    def _load(
        self,
        request: Submit,
        call: DraftCall,
        tool: Tool[..., Any],
        text: str,
        parsed: dict[str, Any],
        inherited: Inherited | None,
        budget: Budget,
    ) -> str:
        """Returns the arguments as they were read. Everything that is kept of the call comes from those."""
        text = sent = text if text.startswith("{") else arguments.without_quotes(text)
        try:
            try:
                if (text := tool.signature.read(sent, parsed, budget)) is not sent and parsed:
                    call.digest = digest(arguments.canonical(parsed))
                    arguments.parse(text, self.settings)  # what came out of quotes is within the limits too
            finally:  # a refusal's message is masked too
                if parsed and (tool.secrets or inherited):
                    _find_secrets(call, tool, text, parsed, inherited, budget)
            call.loaded = loaded = tool.signature.convert(text, parsed, budget)
            call.secrets = call.secrets.with_loaded(loaded.values, loaded.text)
            ctx = self._context(request)
            call.policy |= policies.of_call(self._registry, tool, ctx, loaded)
            # A worker that has not heard of the cache would not end a result that its write has outdated.
            if tool.options.cache and not call.masked and self._peers.is_known_to_all:
                call.policy |= policies.for_cache(self._registry.name, tool, ctx, loaded)
            if tool.options.effect is not Effect.READ:
                call.digest = defaults.digest_of(tool.signature, loaded)
                scope = (self._registry.name, request.actor.tenant, tool.name)
                if tool.key:
                    call.key = digest(*scope, keys.identify(tool, ctx, loaded, call.masked))
                else:
                    call.key = digest(*scope, request.conversation, request.actor.id, call.digest)
            budget.accepted()
        except OutOfTime as error:
            call.refusal = too_costly(error).problem
        except Refused as refused:
            call.refusal = refused.problem._replace(message=call.secrets.safe_text(refused.problem.message, 8000))
        except BaseException as error:  # the tool's own validators, key or resource
            place = Place("arguments", tool.name, None, request.actor.tenant)
            call.refusal = self._hooks.unchecked(contained(error), place, call.secrets)
        return text

    def _context(self, request: Submit) -> Context:
        ctx = Context(request.actor, self._hooks.deps, conversation=request.conversation, dry_run=request.dry_run)
        if request.metadata:
            ctx.metadata = copy.deepcopy(request.metadata)
        return ctx

    async def _run_hooks_of(self, draft: Draft, position: int, call: DraftCall) -> None:
        tool, loaded, request = call.tool, call.loaded, draft.request
        assert tool is not None and loaded is not None
        ctx = self._context(request)
        ctx.ref = ctx.idempotency_key = make_ref(draft.identity, draft.first_position + position)
        try:
            call.refusal = await self._hooks.refusal(tool, ("authorize",), ctx, loaded, call.secrets)
            if call.refusal or not call.may_need_approval:
                return
            asked = await self._hooks.approval(tool, ctx, loaded, call.secrets, call.must_ask)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # also from the validators and serializers that a preview runs
            call.refusal = self._hooks.hook_failed(contained(error), "approval", tool, ctx, call.secrets)
            return
        if asked and draft.parent:  # its bulk call needed none when it started
            call.refusal = problems.NOW_NEEDS_APPROVAL
        elif asked:
            call.policy |= asked.policy
            call.preview = asked.preview
            call.store(asked.arguments)


def _all_masked(parsed: dict[str, Any]) -> str:
    """Until a call has passed validation, nothing says which of its fields are secret: a name may be misspelled."""
    return arguments.to_text(Secrets(frozenset(parsed)).mask(parsed))


def _find_secrets(
    call: DraftCall,
    tool: Tool[..., Any],
    text: str,
    parsed: dict[str, Any],
    inherited: Inherited | None,
    budget: Budget,
) -> None:
    own = Secrets.of_call(tool.secrets, text)
    budget.afford(own.seconds_to_mask(text))
    hiding = Secrets.of_all([own, inherited.secrets]) if inherited else own
    call.masked = Secrets(tool.secrets, hiding.values).mask_arguments(parsed)
    call.secrets = Secrets.of_call(tool.secrets, text, call.masked)


def _leave(room: Room, tenant: str, entered_at: float, _: object) -> None:
    room.leave(tenant, entered_at)


def _needs_hooks(call: DraftCall) -> bool:
    return bool(call.tool and not call.refusal and ("authorize" in call.tool.hooks or call.may_need_approval))
