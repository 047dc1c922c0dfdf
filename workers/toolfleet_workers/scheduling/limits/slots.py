"""The check for concurrency limits and resources. A resource is a limit with one slot.

A taken slot is a row in the ledger, called a hold. It lasts until its claim's handler has exited.
"""

from collections import Counter
from collections.abc import Sequence

from toolfleet_workers.ledger import holds
from toolfleet_workers.ledger.holds import Hold
from toolfleet_workers.lifecycle.records import CallRecord
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.scheduling.limits.base import Candidate, LimitCheck
from toolfleet_workers.scheduling.limits.waiting import Waiting
from toolfleet_workers.scheduling.transaction import Transaction

_EXCLUSIVE_STEPS = frozenset({Step.RUN, Step.UNDO})


class SlotCheck(LimitCheck):
    def __init__(self, waiting: Waiting) -> None:
        self._waiting = waiting
        self._reservation: SlotReservation | None = None
        #: The names whose slots went to candidates that have been turned away in the current transaction.
        self._spare: set[str] = set()

    def admit(self, transaction: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        wanted = {candidate: slots for candidate in candidates if (slots := _wanted(candidate))}
        self._reservation = reservation = SlotReservation(transaction, wanted) if wanted else None
        if not reservation:
            return candidates
        admitted, self._spare = [], set()
        for candidate in candidates:
            got = reservation.got.get(candidate)
            has_all = got is None or (len(candidate.calls) == 1 and len(got) == len(wanted[candidate]))
            if has_all or self._fits(transaction, candidate, got or {}):
                admitted.append(candidate)
            else:
                self._spare.update(got or ())
        return admitted

    def finish(self, transaction: Transaction, admitted: Sequence[Candidate]) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation:
            if spare := reservation.keep_only(transaction, admitted):
                self._waiting.left_free(spare, transaction.now)
            if waited := [each for each in admitted if each.claim.holds and each.calls[0][1].waits_for]:
                free = reservation.free_after(admitted)
                for candidate in waited:
                    for name, _, _ in candidate.claim.holds:
                        self._waiting.lanes.contended[name] = transaction.now
                        self._waiting.opens(candidate, name, transaction.now, free[name])

    def _fits(self, transaction: Transaction, candidate: Candidate, got: dict[str, Hold]) -> bool:
        """Whether the candidate may start with the slots that it got. A batch drops calls whose resource is busy."""
        lacking = [(limit, name) for limit, name in candidate.claim.limits if limit.concurrency and name not in got]
        resources = {_resource(candidate, call) for _, call in candidate.calls}
        # It waits for what is really taken, and not for a slot that is about to be given back.
        lacking.sort(key=lambda pair: pair[1] in self._spare)
        if lacking and (lacking[0][1] not in self._spare or not resources.isdisjoint({None, *got, *self._spare})):
            self._waiting.for_slot(transaction, candidate, lacking[0][0].name, lacking[0][1])
            return False
        free, used = [], set()
        for turn, call in candidate.calls:
            resource = _resource(candidate, call)
            if resource is None or (resource in got and (candidate.whole or resource not in used)):
                free.append((turn, call))
                used.add(resource)
            elif candidate.whole:
                self._waiting.for_release(transaction, candidate, candidate.calls, resource)
                return False
            else:
                self._waiting.for_release(transaction, candidate, [(turn, call)], resource)
        candidate.calls = free
        return bool(free)


class SlotReservation:
    """Takes every slot that some candidates want in one statement, and later gives back those that go unused."""

    def __init__(self, transaction: Transaction, wanted: dict[Candidate, dict[str, int]]) -> None:
        sizes = {name: size for slots in wanted.values() for name, size in slots.items()}
        # Slots that this transaction releases are still this worker's, so they pass to a new claim without a race.
        # That holds only for a row that is still there: one whose lease ran out may be another worker's by now.
        releasing = {hold for hold in transaction.released if hold.name in sizes}
        counted = {name for name, size in sizes.items() if size > 1} | {hold.name for hold in releasing}
        taken = holds.taken(transaction.tx, counted)
        self._passed_on = {(hold.name, hold.slot) for hold in taken if hold in releasing}
        self._sizes = sizes
        self._busy = busy = {(hold.name, hold.slot) for hold in taken} - self._passed_on
        #: The holds that each candidate got, by name.
        self.got: dict[Candidate, dict[str, Hold]] = {candidate: {} for candidate in wanted}
        next_slot = dict.fromkeys(sizes, 0)
        new = []
        for candidate, slots in wanted.items():
            for name, size in slots.items():
                slot = next_slot[name]
                while (name, slot) in busy:
                    slot += 1
                if slot < size:
                    self.got[candidate][name] = hold = Hold(name, slot, candidate.claim.token)
                    if (name, slot) not in self._passed_on:
                        new.append(hold)
                    slot += 1
                next_slot[name] = slot
        worker = next(iter(wanted)).claim.worker
        if new and len(granted := holds.take(transaction.tx, new, worker)) < len(new):
            granted |= self._passed_on
            for candidate, got in self.got.items():
                self.got[candidate] = {name: hold for name, hold in got.items() if hold[:2] in granted}

    def keep_only(self, transaction: Transaction, admitted: Sequence[Candidate]) -> set[str]:
        """Gives the admitted candidates their holds, and the rest back. Returns the names of the rest."""
        for candidate in admitted:
            if got := self.got.get(candidate):
                # A batch may have dropped some calls, and then needs fewer holds than it got.
                names = _wanted(candidate) if candidate.claim.batch else list(got)
                candidate.claim.holds = list(map(got.pop, names))
                if self._passed_on:
                    transaction.handed_over += [hold for hold in candidate.claim.holds if hold[:2] in self._passed_on]
        unused = [hold for got in self.got.values() for hold in got.values()]
        transaction.unused += [hold for hold in unused if hold[:2] not in self._passed_on]
        return {hold.name for hold in unused}

    def free_after(self, admitted: Sequence[Candidate]) -> dict[str, int]:
        """Returns how many slots of each name are left once these candidates have started."""
        used = Counter(name for name, _ in self._busy)
        used.update(hold.name for candidate in admitted for hold in candidate.claim.holds)
        return {name: max(size - used[name], 0) for name, size in self._sizes.items()}


def _wanted(candidate: Candidate) -> dict[str, int]:
    """Returns the names of which the candidate needs a slot, each with the number of slots that it has."""
    wanted = {name: limit.concurrency for limit, name in candidate.claim.limits if limit.concurrency}
    for _, call in candidate.calls:
        if resource := _resource(candidate, call):
            wanted[resource] = 1
    return wanted


def _resource(candidate: Candidate, call: CallRecord) -> str | None:
    return call.policy.get("resource") if candidate.claim.step in _EXCLUSIVE_STEPS and call.writes else None
