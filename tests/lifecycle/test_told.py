"""Which results are stored once they are replaced."""

import json

from toolfleet_contracts import State
from toolfleet_workers.lifecycle import told
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord


def test_the_first_words_of_a_pending_result_are_kept_however_often_its_note_changes():
    call = CallRecord(0, "c", "ship", "", {}, state=State.PENDING, reported=State.PENDING, message="Step 0.")
    turn = TurnRecord("0" * 32, "fleet", "acme", "c", "t", "u-1", [], "", 0, ready=True, calls=[call])
    for step in range(1, 50):
        before, call.message = told.results_given(turn), f"Step {step}."
        told.keep_replaced(turn, before, step)
    ((first, last),) = told.histories(turn, [call])
    assert "Step 0." in first.text and "Step 49." in last.text and (first.until, last.until) == (49, None)
    assert len(json.loads(call.earlier_results)) == 1
