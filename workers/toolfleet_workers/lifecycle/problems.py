"""What the model is told when the fleet, and not the tool, decides how a call ends."""

from collections.abc import Sequence

from toolfleet_contracts import Code, NextStep
from toolfleet_contracts.codes import Problem

_CANCELLED = {
    Code.CANCELLED: ("The turn was cancelled.", NextStep.DO_NOT_RETRY),
    Code.DEADLINE_PASSED: ("The turn's deadline passed.", NextStep.RETRY_LATER),
    Code.SIBLING_FAILED: (
        "Another call in the same turn did not succeed, or is not known to have.",
        NextStep.RETRY_LATER,
    ),
    Code.QUORUM_ENDED: ("The turn was decided by its other calls.", NextStep.DO_NOT_RETRY),
    Code.BEHIND_UNKNOWN: (
        "It had to follow another call in the same turn, whose outcome is unknown.",
        NextStep.ASK_USER,
    ),
}

PENDING = Problem(
    Code.APPROVAL_PENDING,
    "This call has not run: it waits for a person's approval, and runs if that is given. "
    "Do not send it again. Tell the user that it is awaiting approval.",
    NextStep.DO_NOT_RETRY,
)
UNCONFIRMED = Problem(
    Code.CONFIRMATION_PENDING,
    "This call has not run: it waits for the user to confirm it in the application, which you cannot do for them. "
    "Do not send it again. Tell the user that it needs their confirmation.",
    NextStep.DO_NOT_RETRY,
)
CALLED_OFF = Problem(Code.CANCELLED, "An operator cancelled this call. It did not run.", NextStep.ASK_USER)
HELD = Problem(
    Code.APPROVAL_PENDING,
    "This call has not run: it waits for another call in the same turn, which needs a person's approval. "
    "Do not send it again.",
    NextStep.DO_NOT_RETRY,
)
STARTED = Problem(
    Code.PENDING,
    "This call has started, and its result comes later. Do not send it again. Tell the user that it is in progress.",
    NextStep.DO_NOT_RETRY,
)
BEHIND_STARTED = Problem(
    Code.PENDING,
    "This call has not run yet: it waits for another call in the same turn, which is in progress, and follows by "
    "itself. Do not send it again.",
    NextStep.DO_NOT_RETRY,
)
ORIGINAL_PENDING = Problem(
    Code.PENDING, "That call has not ended, and its result comes later. Do not send it again.", NextStep.DO_NOT_RETRY
)
MAY_BE_UNDONE = Problem(
    Code.PENDING,
    "This call has run, but it is undone unless another call in the same turn, which is in progress, succeeds too. "
    "Do not send it again.",
    NextStep.DO_NOT_RETRY,
)
NOT_FINISHED = Problem(Code.TIMEOUT, "The tool's work did not end in time.", NextStep.RETRY_LATER)
EXPIRED = Problem(Code.APPROVAL_EXPIRED, "Nobody approved this call in time. It did not run.", NextStep.ASK_USER)
UNKNOWN = Problem(
    Code.OUTCOME_UNKNOWN,
    "This call may or may not have taken effect. Do not repeat it, with these or other arguments. "
    "Tell the user that its outcome is not confirmed yet.",
    NextStep.DO_NOT_RETRY,
)
NOT_APPLIED = Problem(Code.NOT_APPLIED, "It is confirmed that this call changed nothing.", NextStep.RETRY_LATER)
TIMED_OUT = Problem(Code.TIMEOUT, "The tool did not answer in time.", NextStep.RETRY_LATER)
CRASHED = Problem(Code.TOOL_FAILED, "The tool failed unexpectedly.", NextStep.DO_NOT_RETRY)
UNWRITABLE = Problem(Code.TOOL_FAILED, "The tool's output cannot be written as JSON.", NextStep.DO_NOT_RETRY)
UNREACHABLE = Problem(Code.TOOL_FAILED, "The tool could not reach a service it needs.", NextStep.RETRY_LATER)
UNANSWERED = Problem(Code.TOOL_FAILED, "The tool gave no answer for this call.", NextStep.RETRY_LATER)
GAVE_UP = Problem(Code.TOOL_FAILED, "The tool could not do this, and changed nothing.", NextStep.DO_NOT_RETRY)
LOST = Problem(Code.WORKER_LOST, "The worker stopped while it ran this call.", NextStep.DO_NOT_RETRY)
BUSY = Problem(Code.RETRIES_EXHAUSTED, "The tool is busy or unavailable. Nothing changed.", NextStep.RETRY_LATER)
FORBIDDEN = Problem(Code.FORBIDDEN, "This user is not allowed to make this call.", NextStep.DO_NOT_RETRY)
AGAINST_RULES = Problem(Code.CHECK_FAILED, "A business rule refuses this call.", NextStep.ASK_USER)
UNCHECKED = Problem(Code.CHECK_UNAVAILABLE, "This call could not be checked, so it did not run.", NextStep.RETRY_LATER)
KEY_CONFLICT = Problem(
    Code.IDEMPOTENCY_CONFLICT,
    "An earlier call already covers this, with different arguments. This one did not run.",
    NextStep.ASK_USER,
)
KEY_OF_FORGOTTEN = Problem(
    Code.IDEMPOTENCY_CONFLICT,
    "An earlier call already covers this, and its record is no longer kept. This one did not run.",
    NextStep.DO_NOT_RETRY,
)
PURGED = "The details of this call are no longer kept."
KEY_OF_ERASED = Problem(
    Code.IDEMPOTENCY_CONFLICT,
    "An earlier call already covers this. Its secret arguments are no longer kept, so they cannot be compared with "
    "these. This one did not run.",
    NextStep.ASK_USER,
)
STILL_OPEN = Problem(
    Code.IDEMPOTENCY_CONFLICT,
    "The same call from an earlier turn has not ended, or its outcome is unknown. This one did not run. "
    "That one may take effect before or after this turn's other calls.",
    NextStep.ASK_USER,
)
ORIGINAL_UNDONE = Problem(
    Code.ORIGINAL_UNDONE,
    "That call was undone, so this is not done. This call changed nothing.",
    NextStep.RETRY_LATER,
)
ORIGINAL_WAITING = Problem(
    Code.ORIGINAL_WAITING,
    "That call is still waiting, and this one could not wait for it. This call changed nothing.",
    NextStep.DO_NOT_RETRY,
)
CHANGED_SINCE_APPROVAL = Problem(
    Code.TOOL_CHANGED,
    "The tool has changed, so this call would no longer do what was approved. It did not run.",
    NextStep.RETRY_LATER,
)
NOW_NEEDS_APPROVAL = Problem(
    Code.TOOL_CHANGED,
    "The tool has changed, and this call now needs an approval that it lacks. It did not run.",
    NextStep.RETRY_LATER,
)
ALL_ITEMS_FAILED = Problem(Code.ALL_ITEMS_FAILED, "No item succeeded. Nothing changed.", NextStep.ASK_USER)


def cancelled(code: str) -> Problem:
    reason, next_step = _CANCELLED[Code(code)]
    return Problem(code, f"{reason} This call changed nothing.", next_step)


def leaving_original(problem: Problem) -> Problem:
    """Add to a cancelled duplicate's message that its original may still take effect."""
    return problem._replace(message=f"{problem.message} The earlier call is not affected, and may still take effect.")


def key_of_another_actor(done: bool) -> Problem:
    what = "has already done this" if done else "has already asked for this, and that may take effect"
    return Problem(Code.IDEMPOTENCY_CONFLICT, f"Someone else {what}. This call did not run.", NextStep.ASK_USER)


def not_available(name: str, nearest: Sequence[str] = ()) -> Problem:
    """Return the problem for a tool that is missing or hidden from the actor. The model must not learn which.

    nearest: tools with similar names that the actor may use.
    """
    if nearest:
        message = (
            f"There is no tool named {name!r}. Did you mean {' or '.join(map(repr, nearest))}? Use its exact name."
        )
        return Problem(Code.TOOL_NOT_AVAILABLE, message, NextStep.FIX_ARGUMENTS)
    message = f"There is no tool named {name!r}. Use only the tools that you were given."
    return Problem(Code.TOOL_NOT_AVAILABLE, message, NextStep.DO_NOT_RETRY)


def dependency_failed(position: int, tool: str, state: str) -> Problem:
    message = f"It depends on call {position + 1} of the turn ({tool}), which is {state}. This call did not run."
    return Problem(Code.DEPENDENCY_FAILED, message, NextStep.DO_NOT_RETRY)


def denied(reason: str) -> Problem:
    message = "A person denied this call. It did not run." + (f" Their reason: {reason}" if reason else "")
    return Problem(Code.APPROVAL_DENIED, message, NextStep.DO_NOT_RETRY)


def dry_run(needs_approval: bool) -> Problem:
    then = "would wait for a person's approval" if needs_approval else "would run"
    message = f"Dry run: nothing changed. This call passed its checks and {then}."
    return Problem(Code.DRY_RUN, message, NextStep.DO_NOT_RETRY)


def against_merge(rule: str, why: str) -> Problem:
    message = f"This turn runs under the rule {rule}, {why}. This call did not run."
    return Problem(Code.NOT_ALLOWED_BY_MERGE, message, NextStep.ASK_USER)


def repeated(count: int, message: str | None, identical: bool) -> str:
    """Add to a failure's message that the model should stop sending the call.

    `identical` says that the calls are known to have had the same arguments. With secret arguments that is not known.
    """
    if identical:
        return f"{message} This same call has now failed {count} times. Stop sending it, and tell the user."
    return f"{message} Calls like this one have now failed {count} times. Stop sending them, and tell the user."


def breaker_open(limit: str) -> Problem:
    message = f"The service behind this tool ({limit}) is failing, so this call was not sent. Nothing changed."
    return Problem(Code.BREAKER_OPEN, message, NextStep.RETRY_LATER)


def declined(reason: str) -> Problem:
    message = "The user declined this call. It did not run." + (f" Their reason: {reason}" if reason else "")
    return Problem(Code.APPROVAL_DENIED, message, NextStep.DO_NOT_RETRY)
