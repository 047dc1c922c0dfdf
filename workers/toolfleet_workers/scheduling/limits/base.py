"""What a kind of limit has to implement, and the claims that it is asked about."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.transaction import Transaction

TurnAndCall = tuple[TurnRecord, CallRecord]


@dataclass(slots=True, eq=False)
class Candidate:
    """A claim that will be made if it passes every check."""

    claim: Claim
    #: One call, or the calls of a batch. A check may take some out, unless `whole` is set.
    calls: list[TurnAndCall]
    #: Whether it is a batch in doubt, which must run with all of its calls or not at all.
    whole: bool


class LimitCheck(ABC):
    """One kind of limit. Its methods run on the scheduler's thread, inside the transaction that claims."""

    @abstractmethod
    def admit(self, transaction: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        """Returns the candidates that may start. It must hand each of the others to `Waiting`, as `PauseCheck` does."""

    def finish(self, transaction: Transaction, admitted: Sequence[Candidate]) -> None:  # noqa: B027
        """Learns which candidates passed every check, so that it can give back what it reserved for the rest."""
