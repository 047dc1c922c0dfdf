"""Deleting closed turns, because they are old or their actor is erased. Only each one's identity stays.

A dedupe key outlasts its turn, so neither the turn nor its action can run again. A turn stays while the outbox has a
notice about it. The pages of a bulk call's items go after that call, and are remembered too: a worker that was paused
may still try to admit one.
"""

from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import cast, delete, exists, func, select, text, true

from toolfleet_contracts.identity import make_ref
from toolfleet_workers.ledger import rewriting
from toolfleet_workers.ledger import turns as stored_turns
from toolfleet_workers.ledger.schema import calls, events, forgotten, notices, outputs, progress, turns, workers
from toolfleet_workers.ledger.sql import among, given, insert_rows, update_rows
from toolfleet_workers.ledger.steps import HEADS, Head, in_parts, one_step
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import anonymity

_REMEMBER = insert_rows(forgotten, ["identity"]).on_conflict_do_nothing()
_DELETE = (
    *(delete(table).where(among(table.c.turn_id)) for table in (calls, events, outputs, progress)),
    delete(turns).where(among(turns.c.id)),
)
_BULK_CALLS = select(calls.c.turn_id, calls.c.position).where(among(calls.c.turn_id), calls.c.frozen.is_not(None))
_asked = cast(given(turns.c.identity)["identity"], forgotten.c.identity.type)
_RECALL = select(true()).where(forgotten.c.identity == _asked)
_MARK = update_rows(turns, ["id"], ["id", "erasing"])
#: The condition of a partial index.
IS_MARKED = text("erasing IS NOT NULL")


def forget_old(tx: Tx, fleet: str, older_than: float) -> tuple[int, bool]:
    """Deletes some purged turns that were closed this many seconds ago. Returns how many, and if there may be more."""
    cutoff = tx.now - older_than
    old = HEADS.where(turns.c.fleet == fleet, text("purged"), turns.c.created_at < cutoff, turns.c.closed_at < cutoff)
    old = old.where(turns.c.parent.is_(None)).order_by(turns.c.created_at)
    heads, more = one_step(tx, old.with_for_update(skip_locked=True))
    if heads := _free_to_go(tx, fleet, heads):
        _mark_pages(tx, {head: [head.actor_id] for head in heads})
        _delete(tx, heads)
    return len(heads), more and bool(heads)


def is_forgotten(tx: Tx, identity: str) -> bool:
    return bool(tx.run_rows(_RECALL, [(identity,)]))


def mark(tx: Tx, people: Mapping[Head, Collection[str]]) -> None:
    """Has these people erased from each of these turns once it is closed. The turns must be locked."""
    tx.run_rows(_MARK, [(head.id, sorted({*(head.erasing or ()), *names})) for head, names in people.items()])


def erase_marked(tx: Tx, fleet: str, after: int, wait: bool = False) -> tuple[int, int]:
    """Erases people from closed turns that are marked. Returns from how many, and the id to go on `after` or else 0.

    Purged pages are not counted, since they may be going only for their age.
    """
    marked = HEADS.where(turns.c.fleet == fleet, IS_MARKED, turns.c.id > after, turns.c.closed_at.is_not(None))
    found, _ = one_step(tx, marked.order_by(turns.c.id).with_for_update(skip_locked=not wait))
    if not (heads := _free_to_go(tx, fleet, found)):
        return 0, found[-1].id if found else 0
    pages = _mark_pages(tx, {head: head.erasing or () for head in heads})
    _delete(tx, [head for head in heads if head.actor_id in (head.erasing or ())])
    _anonymize(tx, fleet, [head for head in heads if head.actor_id not in (head.erasing or ())])
    count = sum(not (head.parent and head.purged) for head in heads)
    return count, min([found[-1].id, *(page.id - 1 for page in pages)])


def _free_to_go(tx: Tx, fleet: str, heads: Sequence[Head]) -> list[Head]:
    # A worker of 0.1.0 publishes no release, and would run a deleted turn again.
    is_older = exists().where(workers.c.fleet == fleet, workers.c.release.is_(None), workers.c.expires_at > tx.now)
    if not heads:
        return []
    has_older, has_notices = tx.run(select(is_older, exists().where(notices.c.fleet == fleet))).one()
    if has_older or not has_notices:
        return [] if has_older else list(heads)
    about = func.substr(notices.c.ref, 1, 32)
    owed = select(about).where(notices.c.fleet == fleet, about.in_([head.identity for head in heads]))
    identities = set(tx.run(owed).scalars())
    return [head for head in heads if head.identity not in identities]


def _mark_pages(tx: Tx, people: Mapping[Head, Collection[str]]) -> list[Head]:
    by_id, names = {head.id: head for head in people}, dict[str, Collection[str]]()
    for turn_id, position in tx.run_rows(_BULK_CALLS, [(turn_id,) for turn_id in by_id]):
        names[make_ref(by_id[turn_id].identity, position)] = people[by_id[turn_id]]
    pages = [Head.of(row) for row in tx.run(HEADS.where(turns.c.parent.in_(names)).with_for_update())] if names else []
    mark(tx, {page: names[page.parent or ""] for page in pages})
    return pages


def _delete(tx: Tx, heads: Sequence[Head]) -> None:
    for statement in _DELETE:
        tx.write(statement, [(head.id,) for head in heads])
    tx.write(_REMEMBER, [(head.identity,) for head in heads])


def _anonymize(tx: Tx, fleet: str, heads: Sequence[Head]) -> None:
    if not (people := {head.identity: head.erasing or () for head in heads}):
        return
    for part in in_parts(tx, heads):
        loaded = stored_turns.load(tx, fleet, [head.identity for head in part])
        for turn in loaded:
            turn.revision += 1
            anonymity.from_calls(turn, people[turn.identity])
        rewriting.rewrite_records(tx, loaded, lambda turn, found: anonymity.from_events(found, people[turn.identity]))
    tx.run_rows(_MARK, [(head.id, None) for head in heads])
