"""Erasing a turn's secrets once nothing can need them.

A digest of a short secret gives it away to whoever tries every value, so each digest that a secret went into goes too.
"""

from toolfleet_workers.lifecycle.records import TurnRecord


def erase(turn: TurnRecord) -> list[tuple[str, str]]:
    """For a turn that has closed. Returns the limits' counts that its secrets named, each as a limit and a scope."""
    counts = []
    for call in turn.calls:
        if call.unmasked:
            call.unmasked = None
            turn.touch(call)
        if call.masked:
            scopes = call.policy.pop("scopes", {})
            counts += [(limit, scopes[limit]) for limit in call.policy.pop("secret_scopes", ())]
            call.policy.pop("resource", None)
            call.arguments, call.masked = call.masked, None
            call.digest = turn.fingerprint = ""
            if not call.holds_key:  # one that is held is the tool's own key, which may not hold a secret
                call.key = None
            turn.amend(call)
    return counts
