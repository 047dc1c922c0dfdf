"""Sharing one result among identical reads.

The first such read to be due leads, and runs. The others take its result, after waiting for it if need be. A read is
looked up only once it is due, so it keeps its order in its turn. Any news of a write deposes the leaders that it may
have outdated, also those that still run.
"""

from toolfleet_contracts import State
from toolfleet_contracts.states import FINAL
from toolfleet_contracts.text import digest
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import Step


def actor_of(turn: TurnRecord) -> str:
    return name_of_actor(turn.fleet, turn.tenant, turn.actor_id)


def name_of_actor(fleet: str, tenant: str, actor_id: str) -> str:
    return digest(fleet, tenant, actor_id)


def asks(turn: TurnRecord, call: CallRecord, now: float) -> bool:
    """Whether it has just become due, and could do without running. A handler may answer a dry run differently."""
    is_due = call.step is Step.RUN and call.due_at is not None and call.due_at <= now
    return is_due and "cache_key" in call.policy and not (call.attempts or call.waits_for or turn.dry_run)


def may_have_written(call: CallRecord) -> bool:
    return call.writes and call.attempts > 0 and call.state is not State.RUNNING


def has_result(leader: CallRecord, call: CallRecord, now: float) -> bool:
    is_fresh = now < (leader.settled_at or 0) + call.policy["cache"]
    return leader.state is State.SUCCEEDED and leader.output is not None and is_fresh


def is_on_its_way(leader: CallRecord) -> bool:
    return leader.state not in FINAL and leader.step is Step.RUN


def take_result(turn: TurnRecord, call: CallRecord, ref: str, leader: CallRecord, now: float) -> None:
    turn.end(call, State.SUCCEEDED, None, now, cached_from=ref)
    call.output, call.truncated, call.images = leader.output, leader.truncated, leader.images
    call.message, call.policy["cached_from"] = leader.message, ref
    turn.amend(call)
