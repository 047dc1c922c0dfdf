"""How a bulk call's frozen list is admitted: as turns of one page each, a few pages ahead of the work."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from toolfleet_contracts import Code, Outcome
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.lifecycle.call_fields import Policy
from toolfleet_workers.lifecycle.records import CALLED_OFF

#: How many pages may wait or run at once.
OPEN_PAGES = 16


class PageTurn(NamedTuple):
    """A page that has been admitted."""

    identity: str
    outcome: Outcome
    #: Whether every item has a result, if only `pending`.
    ready: bool
    stop: str | None


class Plan(NamedTuple):
    #: Why no more items may start, if that is so.
    stop: Code | None
    #: The identities of the pages that must be stopped for that reason.
    to_stop: list[str]
    #: The pages to admit now, each as the index of its first item.
    to_admit: list[int]
    #: The result of this step once that is done.
    result: AttemptResult


def is_called_off(stop: str | None) -> bool:
    """Whether the reason for which the bulk call's turn has stopped also stops the items."""
    return stop in CALLED_OFF


def overrides(reason: str, earlier: str | None) -> bool:
    """Whether a page is to be stopped for this reason. Only a cancel reaches pending items, so it beats any other."""
    return earlier is None or (reason == Code.CANCELLED and earlier != reason)


def plan(pages: Sequence[int], admitted: Mapping[int, PageTurn], turn_stop: str | None) -> Plan:
    """Decides what to do next for a bulk call. Pages are named by the index of their first item."""
    stop = Code(turn_stop) if turn_stop and is_called_off(turn_stop) else None
    stop = stop or next((Code(page.stop) for page in admitted.values() if page.stop), None)
    open_pages = [page for page in admitted.values() if page.outcome is Outcome.PENDING]
    to_stop = [page.identity for page in open_pages if overrides(stop, page.stop)] if stop else []
    waiting = [first for first in pages if first not in admitted]
    # Pages that will never run are admitted too, as cancelled, so that no stale worker can still start them.
    busy = sum(not page.ready for page in open_pages)
    to_admit = waiting[: OPEN_PAGES if stop else max(OPEN_PAGES - busy, 0)]
    if not (busy or waiting or to_stop):
        return Plan(stop, [], [], AttemptResult(AttemptOutcome.SUCCEEDED))
    again = AttemptResult(AttemptOutcome.GATHERING, after=0 if to_admit or to_stop else None)
    return Plan(stop, to_stop, to_admit, again)


def item_policy(bulk_policy: Policy, approved: bool) -> Policy:
    """Returns what each item inherits from its bulk call. That call's approval stands for all of its items."""
    policy = Policy(covered=approved)
    if approved:
        for name in ("approvers", "approved_as", "approvals", "approvals_needed", "confirmed", "all_defaults"):
            if name in bulk_policy:
                policy[name] = bulk_policy[name]
    return policy
