"""The step that admits a call which another team's worker has recorded."""

import json

from toolfleet_contracts.calls import ProposedCall
from toolfleet_contracts.messages import Submit
from toolfleet_workers.admission import Admission
from toolfleet_workers.execution.attempt import Attempt, Results
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult, Verdict


async def admit(admission: Admission, attempt: Attempt) -> Results:
    claimed, tool, validation = attempt.calls[0], attempt.claim.tool, admission.validation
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
        validate = admission.validate
        draft = validation.at_once(request, validate) or await validation.in_thread(request, validate)
        draft.first_position = claimed.position
        await admission.run_hooks(draft)
    (call,), effect = draft.calls, tool.options.effect
    verdict = Verdict(call.digest, call.policy, call.key, call.text, call.masked, call.preview, effect, call.refusal)
    return attempt.for_all(AttemptResult(AttemptOutcome.ADMITTED, verdict=verdict))
