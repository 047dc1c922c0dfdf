"""A person's decisions on a call. The command line shares these, so they need none of the `serve` extra."""

from collections.abc import Callable, Collection
from typing import Any

from toolfleet_contracts import Actor
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.lifecycle import approval
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.masking import Secrets
from toolfleet_workers.tools.outputs import encode

CallChange = Callable[[TurnRecord, CallRecord, float], None]


def decision(fleet: Fleet, by: str, roles: Collection[str], approve: bool, reason: str) -> CallChange:
    def change(turn: TurnRecord, call: CallRecord, now: float) -> None:
        person = Actor(tenant=turn.tenant, id=by, roles=frozenset(roles))
        approval.decide(turn, call, fleet.options_of(call.tool), person, approve, reason, now)

    return change


def resolution(
    fleet: Fleet, settings: Settings, by: str, roles: Collection[str], happened: bool, output: Any, note: str
) -> CallChange:
    """`output`, unless it is None, is what the model sees: masked and cut like a handler's."""

    def change(turn: TurnRecord, call: CallRecord, now: float) -> None:
        tool, most = fleet.find(call.tool), settings.max_shown_bytes
        secrets = Secrets.of_call(tool.secrets if tool else frozenset(), call.arguments, call.masked)
        shown = None if output is None else encode(output, secrets, most, most).shown
        person = Actor(tenant=turn.tenant, id=by, roles=frozenset(roles))
        approval.resolve(turn, call, fleet.options_of(call.tool), person, happened, shown, secrets.safe_text(note), now)

    return change
