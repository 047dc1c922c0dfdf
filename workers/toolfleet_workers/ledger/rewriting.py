"""Writing stored turns again in full, with the transaction's codec. The turns must be locked."""

from collections.abc import Callable, Sequence

import orjson
from sqlalchemy import Text, cast, select, update

from toolfleet_contracts.identity import make_ref
from toolfleet_workers.ledger import rows, steps
from toolfleet_workers.ledger.bulk import place_of_page
from toolfleet_workers.ledger.schema import calls, events, outputs, pages, progress, turns
from toolfleet_workers.ledger.sql import update_rows
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.records import Event, TurnRecord

_CALL = rows.CallColumns(["position", *rows.CALL_AMENDMENTS, *rows.CALL_CHANGES])
_CALLS = update_rows(calls, ["turn_id", "position"], _CALL.names)
_TURNS = update_rows(turns, ["id"], ["id", "revision", "fingerprint", "metadata"])
_EVENTS = update_rows(events, ["turn_id", "revision"], ["turn_id", "revision", "entries"])
#: Whether a row of audit events may name a person.
NAMES_SOMEONE = cast(events.c.entries, Text).contains('"by"')


def rewrite_records(
    tx: Tx, loaded: Sequence[TurnRecord], edit: Callable[[TurnRecord, list[Event]], list[Event]] = lambda _, same: same
) -> None:
    """Writes turns and their calls, and those of their audit events that name a person, as `edit` returns them."""
    codec, by_id = tx.codec, {turn.id: turn for turn in loaded}
    own = [(t, t.metadata and codec.encode(t.metadata, f"metadata of {t.identity}")) for t in loaded]
    tx.run_rows(_TURNS, [(turn.id, turn.revision, turn.fingerprint, metadata) for turn, metadata in own])
    # One turn's results may be more than PostgreSQL takes in a statement.
    every = (row for turn in loaded for call in turn.calls for row in _CALL.rows(codec, [(turn, call)]))
    for part in steps.split(every, lambda row: len(orjson.dumps(row)), steps.PART_BYTES):
        tx.run_rows(_CALLS, part)
    found = select(events.c.turn_id, events.c.revision, events.c.entries).where(events.c.turn_id.in_(by_id))
    edited = []
    for turn_id, revision, entries in tx.run(found.where(NAMES_SOMEONE)).all():
        turn = by_id[turn_id]
        entries = edit(turn, rows.with_words(codec.decode, turn.identity, entries))
        edited.append((turn_id, revision, rows.with_words(codec.encode, turn.identity, entries)))
    tx.run_rows(_EVENTS, edited)


def rewrite_bodies(tx: Tx, loaded: Sequence[TurnRecord]) -> None:
    """Writes the turns' long outputs, progress and lists of items. Each may be large, so they go one at a time."""
    identities, bodies = {turn.id: turn.identity for turn in loaded}, []
    for table, what in ((outputs, "whole output"), (progress, "progress")):
        for turn_id, position in tx.run(select(*table.primary_key).where(table.c.turn_id.in_(identities))):
            bodies.append((table, (turn_id, position), f"{what} of {make_ref(identities[turn_id], position)}"))
    if refs := [turn.ref(call) for turn in loaded for call in turn.calls if "bulk" in call.policy]:
        for ref, token, first in tx.run(select(*pages.primary_key).where(pages.c.ref.in_(refs))):
            bodies.append((pages, (ref, token, first), place_of_page(ref, first)))  # type: ignore[arg-type]
    for table, key, place in bodies:
        row = [column == value for column, value in zip(table.primary_key, key, strict=True)]
        text = tx.codec.decode(tx.run(select(table.c.body).where(*row)).scalar_one(), place)
        tx.run(update(table).where(*row).values(body=tx.codec.encode(text, place)))
