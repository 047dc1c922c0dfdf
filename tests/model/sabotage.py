"""Faults that can be put into the product, to show that the model finds them."""

from toolfleet_contracts import State
from toolfleet_workers.lifecycle import duplicates
from toolfleet_workers.lifecycle.records import CallRecord
from toolfleet_workers.scheduling import transaction


def undone_counts_as_done():
    follow = duplicates.follow

    def follow_without_undo(turn, call, first_turn, first, *rest):
        undo, first.undo = first.undo, None
        follow(turn, call, first_turn, first, *rest)
        first.undo = undo

    duplicates.follow = follow_without_undo


def unknown_items_bar_nothing():
    CallRecord.in_doubt = property(lambda call: call.state is State.UNKNOWN and not call.verifying)


def bulk_call_is_summed_up_once():
    sum_up = transaction.sum_up
    transaction.sum_up = lambda turn, call, *rest: (
        sum_up(turn, call, *rest) if call.output is None else turn.unplan(call)
    )


FAULTS = {
    fault.__name__: fault for fault in (undone_counts_as_done, unknown_items_bar_nothing, bulk_call_is_summed_up_once)
}
