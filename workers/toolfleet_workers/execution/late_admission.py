"""The step that admits a call which another team's worker has recorded."""

import json

from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.messages import Submit
from toolfleet_workers.admission import Admission
from toolfleet_workers.execution.attempt import Attempt, Results
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult


async def admit(admission: Admission, attempt: Attempt) -> Results:
    claimed, tool = attempt.calls[0], attempt.claim.tool
    request = Submit.model_construct(
        id="admit",
        actor=claimed.actor,
        conversation=claimed.conversation,
        turn=claimed.turn,
        calls=[ProposedCall(id=claimed.call_id, name=tool.name, arguments=claimed.stored.text)],
        merge=claimed.merge,
        dry_run=claimed.dry_run,
        metadata=json.loads(claimed.metadata or "null"),
    )
    with attempt.in_hook():
        verdict = await admission.verdict(request, claimed.position)
    return attempt.for_all(AttemptResult(AttemptOutcome.ADMITTED, verdict=verdict))
