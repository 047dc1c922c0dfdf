"""A bulk call's frozen list, and the turns in which its items run, a page to a turn."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import orjson
from sqlalchemy import Text, case, cast, delete, exists, func, insert, literal, select

from toolfleet_contracts import Outcome, Progress, State
from toolfleet_contracts.identity import split_ref
from toolfleet_contracts.states import NO_EFFECT, UNDECIDED
from toolfleet_contracts.views import Cause
from toolfleet_workers.ledger.rows import to_policy
from toolfleet_workers.ledger.schema import calls, pages, turns
from toolfleet_workers.ledger.sql import PerRow, among
from toolfleet_workers.ledger.turns import WITH_TURNS, pairs
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.paging import PageTurn
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.tools.defaults import Frozen

PAGE_ITEMS = 250
_CAUSES = 20
_OF_PAGE = calls.c.turn_id == turns.c.id
_REF = turns.c.identity + "-" + cast(calls.c.position, Text)
_DROP_LISTS = delete(pages).where(among(pages.c.ref))
_PAGE_TURN = (turns.c.identity, turns.c.outcome, turns.c.ready, turns.c.stop)
_OPEN = select(turns.c.parent, *_PAGE_TURN).where(among(turns.c.parent), turns.c.outcome == Outcome.PENDING.value)
#: One item's ref and message, with a space between them.
_EXAMPLE = func.min(_REF + " " + calls.c.message)
_COUNTED = PerRow(
    {"ref": turns.c.parent},
    lambda ref: (
        select(turns.c.parent, calls.c.reported, calls.c.code, func.count(), _EXAMPLE)
        .where(_OF_PAGE, turns.c.parent == ref, calls.c.reported.is_not(None))
        .group_by(turns.c.parent, calls.c.reported, calls.c.code)
    ),
)


def add_page(tx: Tx, ref: str, token: str, first_item: int, items: Sequence[Frozen]) -> None:
    """Stores a page, if the claim is still open. A page stored after its call had ended would never be deleted."""
    identity, position = split_ref(ref)
    body = orjson.dumps([list(item) if item.paths else item.text for item in items]).decode()
    row = [
        ref,
        token,
        first_item,
        len(items),
        tx.codec.encode(body, place_of_page(ref, first_item)),
    ]
    turn_id = select(turns.c.id).where(turns.c.identity == identity).scalar_subquery()
    claimed = select(*map(literal, row)).where(
        calls.c.turn_id == turn_id, calls.c.position == position, calls.c.token == token
    )
    tx.run(insert(pages).from_select(list(pages.c), claimed.with_for_update(read=True)))


def place_of_page(ref: str, first_item: int) -> str:
    return f"items from {first_item} of {ref}"


def drop_lists(tx: Tx, refs: Sequence[str]) -> None:
    """Deletes the lists of bulk calls that have ended, since a list may hold secrets."""
    tx.run_rows(_DROP_LISTS, [(ref,) for ref in refs])


def page_starts(tx: Tx, ref: str, token: str) -> list[int]:
    starts = select(pages.c.first_item).where(pages.c.ref == ref, pages.c.token == token)
    return sorted(tx.run(starts).scalars())


def page(tx: Tx, ref: str, token: str, first_item: int) -> list[Frozen]:
    body = select(pages.c.body).where(pages.c.ref == ref, pages.c.token == token, pages.c.first_item == first_item)
    items = orjson.loads(tx.codec.decode(tx.run(body).scalar_one(), place_of_page(ref, first_item)))
    return [Frozen(item, []) if isinstance(item, str) else Frozen(*item) for item in items]


def page_turns(tx: Tx, ref: str) -> dict[int, PageTurn]:
    """The pages that have been admitted, by their first item."""
    found = tx.run(select(turns.c.first_item, *_PAGE_TURN).where(turns.c.parent == ref))
    return {first: PageTurn(identity, Outcome(outcome), *rest) for first, identity, outcome, *rest in found}


def failed_items(tx: Tx, ref: str, first_item: int) -> list[Frozen | None]:
    """The arguments of the items that certainly changed nothing; None for those that are no longer kept whole."""
    kept = case((calls.c.digest != "", calls.c.arguments))
    failed = select(_REF, kept, calls.c.arguments.is_not(None), turns.c.purged, calls.c.policy).where(
        _OF_PAGE, turns.c.parent == ref, turns.c.first_item == first_item, calls.c.state.in_(list(NO_EFFECT))
    )
    failed = failed.where(calls.c.contradicted.is_not(True))
    return [
        text
        and Frozen(tx.codec.decode(text, f"arguments of {item}"), to_policy(tx.codec, item, policy).get("defaults", []))
        for item, text, has_parsed, is_purged, policy in tx.run(failed.order_by(calls.c.position))
        if has_parsed or is_purged or "purged" in policy  # arguments that never parsed would only be refused again
    ]


def has_erased_failures(tx: Tx, ref: str) -> bool:
    erased = exists().where(_OF_PAGE, turns.c.parent == ref, calls.c.state.in_(list(NO_EFFECT)), calls.c.digest == "")
    return bool(tx.run(select(erased)).scalar())


def open_pages(tx: Tx, refs: Collection[str]) -> dict[str, list[PageTurn]]:
    """Returns, for those of the bulk calls that have any, the admitted pages with an item that has not ended."""
    found: dict[str, list[PageTurn]] = {}
    for ref, identity, outcome, *rest in tx.run_rows(_OPEN, [(ref,) for ref in refs]):
        found.setdefault(ref, []).append(PageTurn(identity, Outcome(outcome), *rest))
    return found


def progress(tx: Tx, totals: Mapping[str, int | None]) -> dict[str, Progress]:
    """Counts the items of bulk calls, which are given by ref with the length of their lists."""
    counted: dict[str, list[Any]] = {ref: [] for ref in totals}
    for ref, *row in tx.run_each(_COUNTED, [(ref,) for ref in totals]):
        counted[ref].append(row)
    return {ref: _progress(tx, rows, totals[ref]) for ref, rows in counted.items()}


def _progress(tx: Tx, counted: Sequence[Any], total: int | None) -> Progress:
    counts = dict.fromkeys(State, 0)
    failures: dict[str, Cause] = {}
    for status, code, count, example in sorted(counted, key=lambda row: (-row[2], row[1] or "")):
        counts[State(status)] += count
        if code and status not in UNDECIDED:
            listed = code in failures or len(failures) < _CAUSES
            ref, _, message = (example or "").partition(" ")
            cause = Cause(
                count=0, example=tx.codec.decode(message, f"message of {ref}")[:300] if listed and ref else None
            )
            failures.setdefault(code if listed else "OTHER", cause).count += count
    return Progress(
        total=total,
        succeeded=counts[State.SUCCEEDED],
        failed=counts[State.FAILED] + counts[State.REJECTED],
        cancelled=counts[State.CANCELLED],
        unknown=counts[State.UNKNOWN],
        remaining=(total or 0) - sum(counts.values()) + sum(counts[state] for state in UNDECIDED),
        failures=failures,
    )


def items(
    tx: Tx, ref: str, state: State | None, start: int, limit: int, code: str = ""
) -> list[tuple[TurnRecord, CallRecord]]:
    found = WITH_TURNS.where(
        turns.c.parent == ref,
        turns.c.first_item > start - PAGE_ITEMS,
        turns.c.first_item + calls.c.position >= start,
    )
    if code:
        found = found.where(calls.c.code == code)
    if state:
        # As in `Progress`, an item that was refused counts as failed.
        found = found.where(calls.c.state.in_([state, State.REJECTED] if state is State.FAILED else [state]))
    return pairs(tx, tx.run(found.order_by(turns.c.first_item, calls.c.position).limit(limit)))
