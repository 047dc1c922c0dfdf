"""Erases a turn's secrets once nothing can need them.

A short secret can be recovered from its digest by trying every value, so digests made from secrets are erased too.
"""

from toolfleet_workers.lifecycle.records import TurnRecord


def erase(turn: TurnRecord) -> list[tuple[str, str]]:
    """Erase the secrets of a closed turn.

    Returns a (limit, scope) pair for each limit counter that is named after a secret, so that its pause can be deleted.
    """
    counts = []
    for call in turn.calls:
        if call.unmasked:
            call.unmasked = None
            turn.touch(call)
        if call.masked:
            scopes = call.policy.pop("scopes", {})
            counts += [(limit, scopes[limit]) for limit in call.policy.pop("secret_scopes", ())]
            call.policy.pop("resource", None)
            call.job = None
            call.arguments, call.masked = call.masked, None
            call.digest = turn.fingerprint = ""
            if not call.holds_key:  # a key that is still held was declared by the tool, and cannot contain a secret
                call.key = None
            turn.amend(call)
    return counts
