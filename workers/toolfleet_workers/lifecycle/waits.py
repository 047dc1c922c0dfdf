"""Why a call waits, as far as its own record tells. `service.explaining` adds what the rest of the ledger does."""

from datetime import UTC, datetime

from toolfleet_contracts import State
from toolfleet_contracts.states import FINAL
from toolfleet_contracts.views import Reason, Wait
from toolfleet_workers.lifecycle import approval
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import PAUSED, Step
from toolfleet_workers.tools.limit import limit_of_count


def wait(reason: Reason, name: str | None = None, until: float | None = None) -> Wait:
    return Wait(reason=reason, name=name, until=None if until is None else datetime.fromtimestamp(until, UTC))


def of_call(turn: TurnRecord, call: CallRecord) -> Wait | None:
    """Returns None for a call that runs or has its result."""
    if call.token or ((call.state in FINAL or call.state is State.UNKNOWN) and call.step is not Step.UNDO):
        return None
    if call.duplicate_of:
        return wait("original", call.duplicate_of)
    if call.state is State.PENDING_APPROVAL:
        if approval.awaits_confirmation(call):
            return wait("confirmation", until=call.approval_expires_at)
        budgets = ", ".join(call.policy.get("over_budget", ()))
        return wait("budget" if budgets else "approval", budgets or None, call.approval_expires_at)
    if call.state is State.PENDING:
        return wait("deferred", until=call.deferral["until"] if call.deferral else None)
    if call.step is None:
        return wait("earlier_call")
    if call.step in (Step.FOLLOW, Step.ADMIT_PAGES):
        return wait("items" if call.policy.get("bulk") else "original")
    if not (name := call.waits_for):
        return wait("retry", until=call.due_at) if call.parked_in else wait("worker", call.queue)
    if name.startswith(PAUSED):
        return wait("pause")
    if name == call.lane:
        return wait("batch", until=call.due_at)
    return wait("limit", limit) if (limit := limit_of_count(name)) else wait("resource")
