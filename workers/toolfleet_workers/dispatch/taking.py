"""Taking the resources and concurrency slots that a round's choices want."""

from collections.abc import Sequence

from toolfleet_workers.dispatch.claims import Claim
from toolfleet_workers.dispatch.round import Round
from toolfleet_workers.ledger import holds
from toolfleet_workers.ledger.holds import Hold
from toolfleet_workers.lifecycle.records import CallRecord, Step, TurnRecord

Pair = tuple[TurnRecord, CallRecord]

_EXCLUSIVE = frozenset({Step.RUN, Step.UNDO})


class Choice:
    """A claim that is yet to pass the gates.

    whole: it is a batch in doubt, which goes with all of its members or not at all.
    """

    __slots__ = ("claim", "got", "members", "wanted", "whole")

    def __init__(self, claim: Claim, members: list[Pair], whole: bool) -> None:
        self.claim, self.whole = claim, whole
        self.got: dict[str, Hold] = {}
        self.narrow_to(members)

    def narrow_to(self, members: list[Pair]) -> None:
        self.members = members
        #: The names that it must hold, and how many slots each has.
        self.wanted = {name: limit.concurrency for limit, name in self.claim.limits if limit.concurrency}
        for _, call in members:
            if resource := self.resource_of(call):
                self.wanted[resource] = 1

    def resource_of(self, call: CallRecord) -> str | None:
        return call.terms.get("resource") if self.claim.step in _EXCLUSIVE and call.writes else None


class Taking:
    """Takes every slot that the choices want in one statement, and gives back those that go unused."""

    def __init__(self, round: Round, chosen: Sequence[Choice]) -> None:
        self._round = round
        self._chosen = chosen
        sizes = {name: size for choice in chosen for name, size in choice.wanted.items()}
        # Slots that this round releases are still its own, so they pass on without a race.
        # Only a hold that is still there counts: one that outlived its lease may be another's by now.
        releasing = {hold for hold in round.released if hold.name in sizes}
        counted = {name for name, size in sizes.items() if size > 1} | {hold.name for hold in releasing}
        taken = holds.taken(round.tx, counted)
        self._passing = {(hold.name, hold.slot) for hold in taken if hold in releasing}
        busy = {(hold.name, hold.slot) for hold in taken} - self._passing
        next_slot = dict.fromkeys(sizes, 0)
        new = []
        for choice in chosen:
            for name, size in choice.wanted.items():
                slot = next_slot[name]
                while (name, slot) in busy:
                    slot += 1
                if slot < size:
                    choice.got[name] = hold = Hold(name, slot, choice.claim.token)
                    if (name, slot) not in self._passing:
                        new.append(hold)
                    slot += 1
                next_slot[name] = slot
        if new and len(granted := holds.take(round.tx, new, chosen[0].claim.worker)) < len(new):
            granted |= self._passing
            for choice in chosen:
                choice.got = {name: hold for name, hold in choice.got.items() if hold[:2] in granted}

    def keep_only(self, passed: Sequence[Choice]) -> None:
        round, passing = self._round, self._passing
        for choice in passed:
            choice.claim.holds = list(map(choice.got.pop, choice.wanted))
        if passing:
            round.handed_over += [hold for choice in passed for hold in choice.claim.holds if hold[:2] in passing]
        round.released += [hold for choice in self._chosen for hold in choice.got.values() if hold[:2] not in passing]
