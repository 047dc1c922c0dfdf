"""Approving a call with other arguments. They pass all of admission again, and a refusal leaves the call as it was."""

import asyncio
import json
from collections.abc import Callable
from decimal import Decimal

from toolfleet_contracts import CallView, InvalidRequest, NotAllowed, arguments
from toolfleet_contracts import messages as wire
from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.codes import Refused
from toolfleet_workers.admission import Admission
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.ledger import turns
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.lifecycle import edits
from toolfleet_workers.lifecycle.approval import Forbidden
from toolfleet_workers.lifecycle.attempts import Verdict
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.scheduling.transaction import Operation
from toolfleet_workers.service import commands
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.registry import Registry


class Edits:
    def __init__(
        self,
        registry: Registry,
        settings: Settings,
        database: Database,
        hooks: Hooks,
        admission: Admission,
        submit: Callable[[Operation], None],
    ) -> None:
        self._registry = registry
        self._settings = settings
        self._database = database
        self._hooks = hooks
        self._admission = admission
        self._submit = submit

    async def approve(self, request: wire.Edit) -> CallView | None:
        """Returns None if only another team's worker can do it."""
        caller, registry, ref = Caller.of_actor(request.actor), self._registry, request.ref
        turn, call = await self._hooks.in_thread(self._database.query, turns.load_call, registry.name, ref)
        if not caller.covers(turn.tenant):
            raise turns.no_such_call(ref)
        if why := caller.objection(registry, turn, call):
            raise Forbidden(why)
        if not (tool := registry.find(call.tool)):
            return None
        try:
            changes = arguments.parse(tool.property_names.restored(request.arguments_json), self._settings)
        except Refused as refused:
            raise InvalidRequest(refused.problem.message) from None
        json.loads(arguments.without_quotes(request.arguments_json).strip() or "{}", parse_float=_refuse_if_rounded)
        if (merged := edits.merged(call, changes, tool.options)) is None:
            change = commands.decide(caller, ref, True, request.reason, request.version)
        else:
            verdict = await self._admit(turn, call, arguments.to_text(merged))
            change = commands.edit(caller, ref, call.versions, verdict, request.reason, request.version)
        self._submit(change)
        return await asyncio.wrap_future(change.outcome)

    async def _admit(self, turn: TurnRecord, call: CallRecord, text: str) -> Verdict:
        proposed = ProposedCall(id=call.call_id, name=call.tool, arguments=text)
        request = wire.Submit(
            id="edit",
            actor=turn.actor,
            conversation=turn.conversation,
            turn=turn.turn,
            calls=[proposed],
            merge=turn.merge,
            metadata=json.loads(turn.metadata or "null"),
        )
        verdict = await self._admission.verdict(request, call.position, needs_approval=True)
        if verdict.refusal:
            raise NotAllowed(f"The edited call is refused, as {verdict.refusal.code}: {verdict.refusal.message}")
        return verdict


def _refuse_if_rounded(written: str) -> None:
    """The changes are merged as floats, after which admission could no longer tell that an amount had been rounded."""
    if Decimal(repr(float(written))) != Decimal(written):
        raise InvalidRequest("A number has too many digits to be read exactly; write it as a string.")
