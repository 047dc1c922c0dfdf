"""Taking the resources and concurrency slots that a round's choices want."""

from collections.abc import Sequence

from toolfleet_workers.ledger import holds
from toolfleet_workers.ledger.holds import Hold
from toolfleet_workers.lifecycle.records import CallRecord, Step, TurnRecord
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.transaction import Transaction

Pair = tuple[TurnRecord, CallRecord]

_EXCLUSIVE = frozenset({Step.RUN, Step.UNDO})


class Candidate:
    """A claim that is yet to pass the gates.

    whole: it is a batch in doubt, which goes with all of its members or not at all.
    """

    __slots__ = ("calls", "claim", "got", "wanted", "whole")

    def __init__(self, claim: Claim, calls: list[Pair], whole: bool) -> None:
        self.claim, self.whole = claim, whole
        self.got: dict[str, Hold] = {}
        self.narrow_to(calls)

    def narrow_to(self, calls: list[Pair]) -> None:
        self.calls = calls
        #: The names that it must hold, and how many slots each has.
        self.wanted = {name: limit.concurrency for limit, name in self.claim.limits if limit.concurrency}
        for _, call in calls:
            if resource := self.resource_of(call):
                self.wanted[resource] = 1

    def resource_of(self, call: CallRecord) -> str | None:
        return call.policy.get("resource") if self.claim.step in _EXCLUSIVE and call.writes else None


class SlotReservation:
    """Takes every slot that the choices want in one statement, and gives back those that go unused."""

    def __init__(self, transaction: Transaction, candidates: Sequence[Candidate]) -> None:
        self._transaction = transaction
        self._candidates = candidates
        sizes = {name: size for candidate in candidates for name, size in candidate.wanted.items()}
        # Slots that this round releases are still its own, so they pass on without a race.
        # Only a hold that is still there counts: one that outlived its lease may be another's by now.
        releasing = {hold for hold in transaction.released if hold.name in sizes}
        counted = {name for name, size in sizes.items() if size > 1} | {hold.name for hold in releasing}
        taken = holds.taken(transaction.tx, counted)
        self._passing = {(hold.name, hold.slot) for hold in taken if hold in releasing}
        busy = {(hold.name, hold.slot) for hold in taken} - self._passing
        next_slot = dict.fromkeys(sizes, 0)
        new = []
        for candidate in candidates:
            for name, size in candidate.wanted.items():
                slot = next_slot[name]
                while (name, slot) in busy:
                    slot += 1
                if slot < size:
                    candidate.got[name] = hold = Hold(name, slot, candidate.claim.token)
                    if (name, slot) not in self._passing:
                        new.append(hold)
                    slot += 1
                next_slot[name] = slot
        if new and len(granted := holds.take(transaction.tx, new, candidates[0].claim.worker)) < len(new):
            granted |= self._passing
            for candidate in candidates:
                candidate.got = {name: hold for name, hold in candidate.got.items() if hold[:2] in granted}

    def keep_only(self, passed: Sequence[Candidate]) -> None:
        transaction, passing = self._transaction, self._passing
        for candidate in passed:
            candidate.claim.holds = list(map(candidate.got.pop, candidate.wanted))
        if passing:
            transaction.handed_over += [
                hold for candidate in passed for hold in candidate.claim.holds if hold[:2] in passing
            ]
        transaction.released += [
            hold for candidate in self._candidates for hold in candidate.got.values() if hold[:2] not in passing
        ]
