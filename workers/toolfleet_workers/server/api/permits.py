"""Which of the client's requests a token may make. A worker trusts whichever actor a request names, so this decides."""

from typing import assert_never

from toolfleet_contracts import messages as wire
from toolfleet_contracts.http_messages import TakeDeliveries
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.server.access import Access


def require_permit(access: Access, request: wire.Request | TakeDeliveries) -> None:
    """Raises `Forbidden` or `NotFound` unless the token allows the request. It may ask the ledger."""
    caller = access.caller
    match request:
        case wire.Submit() | wire.Cancel() | wire.RetryFailed() | wire.ListTools():
            caller.require_to_act_for(request.actor)
        case wire.Confirm():  # the answer of the call's own actor, for whom the orchestrator speaks
            access.require_to_confirm(request.actor, request.ref)
        case wire.Watch() | wire.GetEvents() | wire.GetCall() | wire.GetProgress() | wire.ListItems():
            caller.require(Purpose.SUBMIT, Purpose.APPROVE, Purpose.VIEW)
            caller.require_tenant(request.actor.tenant)
        case wire.ListApprovals() | wire.Decide() | wire.Edit() | wire.Resolve():
            caller.require_to_decide_as(request.actor)
        case wire.Complete():
            caller.require(Purpose.SUBMIT)
            access.queries.call(access.backend.completion_tokens.ref_of(request.token))  # the reply shows that call
        case wire.Received() | TakeDeliveries():
            caller.require(Purpose.SUBMIT)
        case _:
            assert_never(request)
