"""The commands that change a call or a turn after its admission.

Each returns a `Change`. A worker hands that to its scheduler, and any other process passes it to `run_outside_worker`.
"""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from toolfleet_contracts import Actor, CallView, Code, InvalidRequest, NotAllowed, NotFound, TurnForgotten
from toolfleet_contracts.codes import Problem
from toolfleet_contracts.identity import split_ref
from toolfleet_contracts.messages import TurnReport
from toolfleet_workers.ledger import encryption, forgetting, notices, releases
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.ledger.turns import no_such_call
from toolfleet_workers.lifecycle import advance, approval, deferrals, edits, resolving
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult, Verdict
from toolfleet_workers.lifecycle.notices import outside_change
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.reports import report_of, view_of
from toolfleet_workers.scheduling.cache import TurnCache
from toolfleet_workers.scheduling.operations import Change
from toolfleet_workers.scheduling.transaction import Transaction
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.completion_tokens import CompletionTokens
from toolfleet_workers.tools.masking import NO_SECRETS, Secrets
from toolfleet_workers.tools.outputs import encode
from toolfleet_workers.tools.registry import Registry

T = TypeVar("T")


def decide(caller: Caller, ref: str, approve: bool, reason: str, version: int | None = None) -> Change[CallView]:
    """Approves or denies a call that waits for approval. `version` is that of the arguments that the caller saw."""

    def change(transaction: Transaction, turn: TurnRecord, call: CallRecord) -> None:
        options = transaction.registry.options_of(call.tool)
        if approve:
            _require_seen(caller, call, version)
        approval.decide(turn, call, options, caller.as_person_of(turn), approve, reason, transaction.now)

    return _decision_on(caller, ref, change)


def edit(
    caller: Caller, ref: str, versions: str | None, verdict: Verdict, reason: str, version: int | None
) -> Change[CallView]:
    """Approves a call with the arguments of `verdict`, which were made from the call when it had these `versions`."""

    def change(transaction: Transaction, turn: TurnRecord, call: CallRecord) -> None:
        options, person, now = transaction.registry.tools[call.tool].options, caller.as_person_of(turn), transaction.now
        if (verdict.arguments, verdict.digest) == (call.arguments, call.digest) or (
            call.versions and call.writes and verdict.digest == call.digest
        ):
            _require_seen(caller, call, version)  # the request has come twice, or another person made the same edit
            return approval.decide(turn, call, options, person, True, reason, now)
        approval.require_open(call, now)
        edits.require_version(call, version if call.versions == versions else -1)
        if approval.awaits_confirmation(call) or len(edits.versions(call)) > edits.MOST_EDITS:
            raise NotAllowed(
                "This call cannot be edited now: it awaits its user's confirmation, or has had too many edits."
            )
        transaction.change_key(turn, call, verdict.key)
        return edits.apply(turn, call, options, verdict, person, reason, now)

    return _decision_on(caller, ref, change)


def confirm(actor: Actor, ref: str, yes: bool, reason: str, version: int | None) -> Change[CallView]:
    """Takes the answer of a call's own actor."""
    caller = Caller.of_actor(actor)

    def change(transaction: Transaction, turn: TurnRecord, call: CallRecord) -> None:
        if not caller.sees(turn):
            raise no_such_call(ref)
        if yes and not call.policy.get("confirmed"):
            edits.require_version(call, version)
        approval.confirm(turn, call, transaction.registry.options_of(call.tool), yes, reason, transaction.now)

    return _decision_on(caller, ref, change)


def resolve(
    caller: Caller, ref: str, happened: bool, output: Any, note: str, contradiction: bool = False
) -> Change[CallView]:
    """Settles an unknown call or undo, or with `contradiction` a contradicted result.

    The model sees `output`, unless it is None, masked and cut like a handler's.
    """

    def change(transaction: Transaction, turn: TurnRecord, call: CallRecord) -> None:
        registry, most = transaction.registry, transaction.settings.max_shown_bytes
        secrets = Secrets.of_call(registry.secrets_of(call.tool), call.arguments, call.masked)
        shown = None if output is None else encode(output, secrets, most, most).shown
        options, person = registry.options_of(call.tool), caller.as_person_of(turn)
        told = secrets.safe_text(note)
        resolving.resolve(turn, call, options, person, happened, shown, told, transaction.now, contradiction)

    return _decision_on(caller, ref, change)


def ask_for_retry(caller: Caller, ref: str) -> Change[CallView]:
    """Records who wants a bulk call's failed items retried. It takes the same rights as deciding on that call."""

    def change(transaction: Transaction, turn: TurnRecord, call: CallRecord) -> None:
        if why := caller.objection(transaction.registry, turn, call):
            raise approval.Forbidden(why)
        if not call.policy.get("retry_asked"):
            call.policy["retry_asked"] = True
            turn.amend(call)
            turn.note(call, "retry_asked", by=caller.id)

    return _decision_on(caller, ref, change)


def complete(tokens: CompletionTokens, token: str, output_json: str, failure: Problem | None) -> Change[CallView]:
    """Ends a deferred call: as failed if there is a `failure`, and else as succeeded. The token is the authority."""
    ref, output = tokens.ref_of(token), parse_output(output_json)

    def find(transaction: Transaction) -> tuple[TurnRecord, CallRecord]:
        if not (found := transaction.find(ref)):
            raise no_such_call(ref)
        return found

    def change(transaction: Transaction) -> None:
        (turn, call), settings = find(transaction), transaction.settings
        secrets = Secrets.of_call(transaction.registry.secrets_of(call.tool), call.arguments, call.masked)
        secrets = Secrets(secrets.names, secrets.values | {tokens.secret_part(ref)})
        if failure:
            # After its secrets are erased they cannot be masked, so a late code is not kept either.
            code = secrets.safe_text(failure.code, 64) if call.digest else ""
            problem = Problem(code or Code.TOOL_FAILED, secrets.safe_text(failure.message), failure.next_step)
            result = AttemptResult(AttemptOutcome.FAILED, problem)
        else:
            if not (secrets.names or call.masked or secrets.occur_in(output_json)):
                secrets = NO_SECRETS
            shown = encode(output, secrets, settings.max_shown_bytes, settings.max_output_bytes)
            result = AttemptResult(AttemptOutcome.SUCCEEDED, output=shown)
        deferrals.complete(turn, call, result, transaction.now, "completion")

    made = Change([split_ref(ref)[0]], change, lambda transaction: view_of(*find(transaction)))
    made.size = len(output_json)
    return made


def parse_output(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidRequest("The output is not valid JSON.") from None


def follow(caller: Caller, identity: str, named: str, watcher: list[str] | None) -> Change[None]:
    """Has `watcher` told whenever the turn changes."""
    return _change_turn(caller, identity, named, lambda turn, _: turn.add_watcher(watcher), lambda _: None)


def cancel(caller: Caller, identity: str, named: str) -> Change[TurnReport]:
    """Stops what has not started in a turn. `named` is how the caller named the turn, for an error message."""

    def change(turn: TurnRecord, now: float) -> None:
        if turn.parent:
            raise NotAllowed("These are items of a bulk call; cancel the turn that holds that call.")
        advance.cancel(turn, now)

    return _change_turn(caller, identity, named, change, report_of)


def watch(caller: Caller, identity: str, named: str, watcher: list[str] | None) -> Change[TurnReport]:
    """Reports how a turn stands, and has its later results sent to `watcher`."""
    return _change_turn(caller, identity, named, lambda turn, _: turn.add_watcher(watcher), report_of)


def run_outside_worker(database: Database, registry: Registry, settings: Settings, change: Change[T]) -> T:
    """Commits a change from a process that is not a worker.

    A worker then finds in the ledger what follows from it: calls to start, watchers to answer, and observers to tell.
    """
    with database.transaction() as tx:
        encryption.require_keys(tx, registry.name, settings.keyring)
        releases.refresh(tx, registry)
        transaction = Transaction(tx, registry, settings, TurnCache())
        transaction.apply([change])
        if change.refusal:
            raise change.refusal
        for turn in transaction.turns.values():
            if turn.changed and turn.watchers:
                turn.wake_at = transaction.now  # a worker that fires this timer reports to the watchers
        saved = transaction.save()
        notices.add(tx, registry.name, [outside_change(turn) for turn in saved if turn.events])
    change.committed(transaction)
    return change.outcome.result()


def _require_seen(caller: Caller, call: CallRecord, version: int | None) -> None:
    """Whoever has approved the call as it is now may repeat that, whichever version their request names."""
    if caller.id not in call.policy.get("approvals", ()):
        edits.require_version(call, version)


def _decision_on(
    caller: Caller, ref: str, change: Callable[[Transaction, TurnRecord, CallRecord], None]
) -> Change[CallView]:
    caller.require(Purpose.APPROVE)

    def find(transaction: Transaction) -> tuple[TurnRecord, CallRecord]:
        found = transaction.find(ref)
        if not found or not caller.covers(found[0].tenant):
            raise no_such_call(ref)
        return found

    return Change(
        [split_ref(ref)[0]],
        lambda transaction: change(transaction, *find(transaction)),
        lambda transaction: view_of(*find(transaction)),
    )


def _change_turn(
    caller: Caller,
    identity: str,
    named: str,
    change: Callable[[TurnRecord, float], None],
    answer: Callable[[TurnRecord], T],
) -> Change[T]:
    caller.require(Purpose.SUBMIT)

    def find(transaction: Transaction) -> TurnRecord:
        turn = transaction.turns.get(identity)
        # Nothing says whose a forgotten turn was, so only an actor is told, whose own tenant is part of the identity.
        if turn is None and caller.own_turns_only and forgetting.is_forgotten(transaction.tx, identity):
            raise TurnForgotten(f"The turn {named} was sent before, and its record is no longer kept.")
        if turn is None or not caller.sees(turn):
            raise NotFound(f"{'This actor has' if caller.own_turns_only else 'There is'} no turn {named}.")
        return turn

    return Change(
        [identity],
        lambda transaction: change(find(transaction), transaction.now),
        lambda transaction: answer(find(transaction)),
    )
