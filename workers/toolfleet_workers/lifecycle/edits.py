"""An approver's edit of a call's arguments. The edited call has been through admission again before it gets here."""

import json
from collections.abc import Mapping
from typing import Any

from toolfleet_contracts import Actor, InvalidRequest, NotAllowed, State
from toolfleet_contracts.text import storable
from toolfleet_workers.lifecycle import approval
from toolfleet_workers.lifecycle.attempts import Verdict
from toolfleet_workers.lifecycle.call_fields import Policy
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.tools import defaults
from toolfleet_workers.tools.masking import MASK
from toolfleet_workers.tools.options import Options

MOST_EDITS = 20


def versions(call: CallRecord) -> list[str]:
    """Returns each version of the arguments as it was shown, oldest first. It is empty for a call never edited."""
    return json.loads(call.versions) if call.versions else []


def version_of(call: CallRecord) -> int:
    return max(len(versions(call)) - 1, 0) + call.policy.get("lapses", 0)


def require_version(call: CallRecord, seen: int | None) -> None:
    """A yes is for the arguments that were shown. One that names no version is for the first."""
    if call.state is State.PENDING_APPROVAL and not call.duplicate_of and (seen or 0) != version_of(call):
        change = "asked for approval again" if "lapses" in call.policy else "been edited"
        raise NotAllowed(f"This call has {change} since you saw it. Read it again, and give its version.")


def merged(call: CallRecord, changes: Mapping[str, Any], options: Options) -> dict[str, Any] | None:
    """Returns the arguments with these changes, or None if they change nothing that the approver was shown."""
    shown = json.loads(call.shown_arguments or "{}")
    if not (changes := {name: value for name, value in changes.items() if name not in shown or shown[name] != value}):
        return None
    if options.editable is not True and (fixed := changes.keys() - (options.editable or ())):
        raise NotAllowed(f"This tool does not let an approver change {storable(min(fixed), 100)!r}.")
    if MASK in json.dumps(changes):
        raise InvalidRequest("A changed argument holds a mask. Give the whole of its value.")
    return {**defaults.as_sent(call.arguments or "{}", call.policy.get("defaults", ())), **changes}


def apply(
    turn: TurnRecord, call: CallRecord, options: Options, verdict: Verdict, editor: Actor, reason: str, now: float
) -> None:
    """All answers about the old arguments lapse, and the edit counts as the editor's approval of the new ones."""
    earlier = versions(call) or [call.shown_arguments or "{}"]
    kept = Policy(after=call.policy["after"]) if "after" in call.policy else Policy()
    if "lapses" in call.policy:
        kept["lapses"] = call.policy["lapses"]
    call.policy = verdict.policy | kept
    call.digest, call.key, call.preview, call.loaded = verdict.digest, verdict.key, verdict.preview, None
    call.arguments, call.masked = verdict.arguments, verdict.masked
    call.versions = json.dumps([*earlier, call.shown_arguments])
    call.approval_expires_at = now + call.policy["approval_ttl"]
    turn.standing = None  # its resource may have changed
    turn.to_follow.append(call)
    turn.note(call, "edited", by=editor.id, version=len(earlier))
    approval.add_approval(turn, call, options, editor, storable(reason, 2000))
