"""A bulk call's items, for a person who filters, downloads or retries them. Every function blocks."""

from collections.abc import Iterator

from toolfleet_contracts import NotAllowed, NotFound, State
from toolfleet_contracts.identity import make_ref, turn_identity
from toolfleet_contracts.messages import RetryFailed
from toolfleet_workers.ledger import bulk
from toolfleet_workers.ledger.audit import Found
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.service.queries import Queries
from toolfleet_workers.service.submission import retry_of_failed_items


def index_of(page: TurnRecord, item: CallRecord) -> int:
    return (page.first_item or 0) + item.position


def scan(
    database: Database, queries: Queries, ref: str, state: State | None, code: str, start: int = 0, step: int = 500
) -> Iterator[Found]:
    """Returns the items from the index `start`, each with its page's turn. It reads `step` of them at a time.

    Whether the caller may see them is checked at once, before the first is asked for.
    """
    turn, call = queries.bulk_call(ref)

    def read(start: int) -> Iterator[Found]:
        while found := database.query(bulk.items, turn.ref(call), state, start, step, code):
            yield from found
            start = index_of(*found[-1]) + 1

    return read(start)


def retry_of(queries: Queries, turn: TurnRecord, call: CallRecord) -> Found | None:
    """Returns the call that has retried this bulk call's failed items, if there is one."""
    identity = turn_identity(turn.fleet, turn.tenant, turn.conversation, f"retry:{turn.ref(call)}")
    try:
        return queries.call(make_ref(identity, 0))
    except NotFound:
        return None


def why_not_retried(queries: Queries, turn: TurnRecord, call: CallRecord) -> str | None:
    """Returns why the caller cannot have this bulk call's failed items retried, or None if they can."""
    try:
        retry_of_failed_items(queries, RetryFailed(id="check", actor=turn.actor, ref=turn.ref(call)))
    except NotAllowed as refusal:
        return str(refusal)
    return queries.objection(turn, call)
