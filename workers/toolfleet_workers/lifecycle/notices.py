"""Who must be told of a change to a turn. Notices are stored with the change, and delivered from the outbox."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from toolfleet_contracts import State
from toolfleet_contracts.states import UNDECIDED
from toolfleet_contracts.text import digest
from toolfleet_workers.lifecycle.records import TurnRecord

#: The kinds of notice for the fleet's two kinds of listener, and for reply queues.
APPROVAL, SETTLED, RESULT = "approval", "settled", "result"
#: The kind that tells a worker's observers of a change made outside any worker, such as from the command line.
OUTSIDE_CHANGE = "outside_change"
#: The kind for a reply queue that is read over HTTP. No worker delivers it: it is kept until a server takes it.
KEPT_RESULT = "kept_result"

_KEPT_QUEUE = re.compile("kept-for-http-[0-9a-f]{32}")


class Owed(NamedTuple):
    kind: str
    #: A call's ref. For `OUTSIDE_CHANGE` it names a turn and a revision; see `split_outside_change`.
    ref: str
    #: The reply queue, for `RESULT` and `KEPT_RESULT`.
    queue: str | None = None
    #: For `KEPT_RESULT`, since a reader may be bound to some tenants.
    tenant: str | None = None


def kept_queue(name: str) -> str:
    """Returns the name that a reply queue has in the ledger when its turns come over HTTP."""
    return f"kept-for-http-{digest(name)}"


def is_kept(queue: str | None) -> bool:
    return bool(queue and _KEPT_QUEUE.fullmatch(queue))


def for_team(kind: str, team: str) -> str:
    """Each team's listeners hear of every call, so each team has its own kinds of notice."""
    return f"{kind}:{team}" if team else kind


def kinds(listeners: Iterable[str]) -> tuple[str, ...]:
    """Returns the kinds of notice that a worker with these kinds of listener delivers."""
    return (RESULT, OUTSIDE_CHANGE, *listeners)


def owed(turn: TurnRecord) -> Iterator[Owed]:
    """Yields what the turn's reply queue and the fleet's listeners are owed for this transaction's changes."""
    settled = [kind for kind in turn.listeners or () if kind.startswith(SETTLED)]
    approval = [kind for kind in turn.listeners or () if kind.startswith(APPROVAL)]
    for call in turn.new_results:
        if is_kept(turn.reply_queue):
            yield Owed(KEPT_RESULT, turn.ref(call), turn.reply_queue, turn.tenant)
        elif turn.reply_queue:
            yield Owed(RESULT, turn.ref(call), turn.reply_queue)
        if settled and call.reported not in UNDECIDED:
            yield from (Owed(kind, turn.ref(call)) for kind in settled)
    if approval:
        for position, what, _ in turn.events:
            call = turn.calls[position]
            # Approvers are told once its own actor has confirmed it, and again after an edit.
            asks = call.state is State.PENDING_APPROVAL and call.policy.get("confirmed", True) and not call.duplicate_of
            if asks and what in (State.PENDING_APPROVAL, "confirmed", "edited"):
                yield from (Owed(kind, turn.ref(call)) for kind in approval)


def outside_change(turn: TurnRecord) -> Owed:
    positions = (call.position for call in turn.new_results)
    return Owed(OUTSIDE_CHANGE, " ".join(map(str, (turn.identity, turn.revision, *positions))))


def split_outside_change(ref: str) -> tuple[str, int, list[int]]:
    """Returns the turn's identity, the revision that the change made, and the positions of calls with new results."""
    identity, revision, *positions = ref.split()
    return identity, int(revision), list(map(int, positions))
