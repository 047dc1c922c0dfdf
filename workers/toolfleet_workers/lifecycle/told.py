"""What the model was told of each call, word for word.

A turn's results are given once every call has one. A call's current result can be made from its record at any time, so
only a result that has been given and is then replaced is stored. Results have their secrets masked.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from toolfleet_contracts import Code, Result, State
from toolfleet_contracts.states import FINAL
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.lifecycle.reports import plain_report, result_of

Results = Sequence[dict[str, Any]]


class Told(NamedTuple):
    text: str
    #: Its status and marks. A change of the text alone, such as a new note on pending work, is not a new result.
    kind: str
    #: When it was replaced, or None if it still holds.
    until: float | None = None


def results_given(turn: TurnRecord) -> Results:
    """Returns the results that the turn gives now. The model is not told of a bulk call's items one by one."""
    return plain_report(turn)["results"] if turn.ready and not turn.parent else ()


def keep_replaced(turn: TurnRecord, before: Results, now: float) -> None:
    """Stores those of the results `before` this transaction that it has replaced."""
    after = results_given(turn)
    for call, old in zip(turn.calls, before, strict=True):
        if turn.has_purged(call) or old.get("code") == Code.APPROVAL_DENIED:
            continue  # nothing would purge it again, or erase the words of the person that it quotes
        if after:
            if old != (new := after[call.position]) and _told(old).text != _told(new).text:
                _keep(turn, call, _told(old, now))
        elif _may_change(turn, call, old):  # nothing is compared until the turn has all its results again
            _keep(turn, call, _told(old, now))


def histories(turn: TurnRecord, calls: Sequence[CallRecord]) -> list[list[Told]]:
    """Returns, for each of these calls of a whole turn, every result that it has given, oldest first."""
    given = results_given(turn)
    # A turn that has given its results goes without some again while a call that was approved runs.
    has_given = any(call.earlier_results for call in turn.calls)
    found = []
    for call in calls:
        told = _earlier(call)
        if result := given[call.position] if given else has_given and result_of(turn, call):
            current = _told(result)
            told = [*(told[:-1] if told and told[-1].text == current.text else told), current]
        found.append(told)
    return found


def _may_change(turn: TurnRecord, call: CallRecord, old: dict[str, Any]) -> bool:
    is_open = old["status"] not in FINAL or call.unknown_items > 0
    may_be_undone = turn.merge == "all_or_nothing" and call.state is State.SUCCEEDED and call.writes
    return is_open or may_be_undone or call.position in turn.changed


def _told(result: dict[str, Any] | Result, until: float | None = None) -> Told:
    made = Result.model_validate(result)
    marks = (made.status, made.code, made.undo, "contradicted" if made.contradicted else None)
    return Told(made.text(), " ".join(filter(None, marks)), until)


def _earlier(call: CallRecord) -> list[Told]:
    return [Told(*each) for each in json.loads(call.earlier_results or "[]")]


def _keep(turn: TurnRecord, call: CallRecord, replaced: Told) -> None:
    told = _earlier(call)
    if told and told[-1].kind == replaced.kind:
        replaced = told.pop()._replace(until=replaced.until)
    call.earlier_results = json.dumps([*told, replaced], ensure_ascii=False)
    turn.changed[call.position] = call
