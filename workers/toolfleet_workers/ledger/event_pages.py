"""Reading a page of a turn's events. It loads only the calls that those events are about."""

from sqlalchemy import select

from toolfleet_contracts import State
from toolfleet_contracts.events import EventPage, place_of
from toolfleet_contracts.identity import make_ref
from toolfleet_contracts.input_limits import MIB
from toolfleet_workers.ledger import bulk, rows
from toolfleet_workers.ledger.schema import calls, events, progress, turns
from toolfleet_workers.ledger.sql import Clock
from toolfleet_workers.ledger.turns import CALL_COLUMNS, TURN_COLUMNS
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.events import Revision, count_of, end_of, events_after
from toolfleet_workers.lifecycle.records import TurnRecord

_REVISIONS_A_PAGE = 500
_OUTPUT_BYTES_A_PAGE = 2 * MIB


def head(tx: Tx, fleet: str, identity: str) -> tuple[TurnRecord, list[State] | None] | None:
    """Returns a turn without its calls, and the statuses of its results if it is ready."""
    of_ready_turn = (calls.c.turn_id == turns.c.id) & turns.c.ready
    found = select(*TURN_COLUMNS, calls.c.reported).outerjoin_from(turns, calls, of_ready_turn)
    listed = tx.run(found.where(turns.c.identity == identity)).all()
    if not listed or (turn := rows.to_turn(tx.codec, listed[0][:-1])).fleet != fleet:
        return None
    return turn, sorted({State(row[-1]) for row in listed}) if turn.ready else None


def page(tx: Tx, turn: TurnRecord, statuses: list[State] | None, after: str) -> EventPage:
    first = place_of(after)[0]
    last = min(turn.revision, first + _REVISIONS_A_PAGE)
    trail = select(events.c.revision, events.c.at, events.c.entries).where(events.c.turn_id == turn.id)
    revisions = {
        number: Revision(number, at, lines, {})
        for number, at, lines in tx.run(trail.where(events.c.revision.between(first, last)))
    }
    newest = select(progress.c.revision, progress.c.at, progress.c.position, progress.c.body)
    for number, at, position, body in tx.run(
        newest.where(progress.c.turn_id == turn.id, progress.c.revision.between(first, last))
    ):
        place = f"progress of {make_ref(turn.identity, position)}"
        revision = revisions.get(number) or Revision(number, at, (), {})
        revisions[number] = revision._replace(progress={**revision.progress, position: tx.codec.decode(body, place)})
    named = {
        position for each in revisions.values() for position in (*each.progress, *(line[0] for line in each.lines))
    }
    counting = calls.c.frozen.is_not(None) & calls.c.state.in_([State.RUNNING, State.PENDING])
    found = select(*CALL_COLUMNS).where(calls.c.turn_id == turn.id, calls.c.position.in_(named) | counting)
    by_position = {call.position: call for call in (rows.to_call(tx.codec, turn, row) for row in tx.run(found))}
    listed = events_after(after, turn, by_position, [revisions[number] for number in sorted(revisions)])
    made = EventPage(next=max(after, end_of(last), key=place_of), more=last < turn.revision, statuses=statuses)
    size = 0
    for event in listed:
        if event.result:
            size += len(event.result.output_json or "") + sum(len(image.base64) for image in event.result.images)
        if made.events and size > _OUTPUT_BYTES_A_PAGE:
            made.next, made.more = made.events[-1].id, True
            break
        made.events.append(event)
    bulks = {turn.ref(call): call for call in by_position.values() if call.frozen and not call.settled_at and call.step}
    if bulks:
        now, counted = (
            tx.run(select(Clock())).scalar_one(),
            bulk.progress(tx, {ref: call.items for ref, call in bulks.items()}),
        )
        made.counts = [count_of(turn, call, counted[ref], now) for ref, call in bulks.items()]
    return made
