"""Finding the one call that makes claiming fail, so that the others can go on.

After a failure the scheduler reads half as many calls from the ledger, and so on until one call fails by itself. Its
turn is then passed over for a while. If that keeps happening and no lock is to blame, the call is given up.
"""

import time
from collections.abc import Iterable

from toolfleet_workers.lifecycle import deploys, problems
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.scheduling.operations import Change
from toolfleet_workers.scheduling.transaction import Operation, Transaction

#: The most calls that one transaction reads from the ledger's lanes.
MAX_PICKED = 10_000
_TRIES = 3
_LONGEST_PAUSE = 60.0
#: A lock may end at any moment, and trying costs little.
_LONGEST_PAUSE_FOR_LOCK = 2.0


class Allowance:
    """What one transaction may read from the ledger, and what it did read."""

    def __init__(self, calls: int, avoid: str) -> None:
        self.left = calls
        #: The identities of the turns to pass over, joined by spaces.
        self.avoid = avoid
        #: The identity and position of each call. The position is None for a turn whose timer was fired.
        self.spent: list[tuple[str, int | None]] = []

    def spend(self, calls: Iterable[tuple[str, int | None]]) -> None:
        before = len(self.spent)
        self.spent += calls
        self.left -= len(self.spent) - before


class Quarantine:
    def __init__(self) -> None:
        self._calls = MAX_PICKED
        #: By identity: how often the turn has failed by itself, and until when it is passed over.
        self._turns: dict[str, tuple[int, float]] = {}

    @property
    def searching(self) -> bool:
        return self._calls < MAX_PICKED

    def allowance(self) -> Allowance:
        if not self._turns:
            return Allowance(self._calls, "")
        now = time.monotonic()
        self._turns = {name: state for name, state in self._turns.items() if state[1] > now - _LONGEST_PAUSE}
        return Allowance(self._calls, " ".join(name for name, (_, until) in self._turns.items() if until > now))

    def succeeded(self, allowance: Allowance) -> None:
        self._calls = MAX_PICKED if allowance.left > 0 else min(2 * self._calls, MAX_PICKED)

    def failed(self, allowance: Allowance, by_lock: bool) -> list[Operation] | None:
        """Returns None if the search goes on. Once it has found its call, it returns any operation that gives it up."""
        if len(allowance.spent) > 1 and self._calls > 1:
            self._calls = min(self._calls, len(allowance.spent)) // 2
            return None
        self._calls, operations = MAX_PICKED, []
        for identity, position in allowance.spent:
            failures = self._turns.get(identity, (0, 0.0))[0] + 1
            pause = min(0.1 * 2 ** min(failures, 10), _LONGEST_PAUSE_FOR_LOCK if by_lock else _LONGEST_PAUSE)
            self._turns[identity] = (failures, time.monotonic() + pause)
            if failures >= _TRIES and position is not None and not by_lock:
                operations.append(_give_up(identity, position))
        return operations


def _give_up(identity: str, position: int) -> Operation:
    def change(transaction: Transaction) -> None:
        if not (turn := transaction.turns.get(identity)):
            return
        call = turn.calls[position]
        # A call that follows others has no outcome of its own to report.
        if call.due_at is not None and call.step is not Step.FOLLOW:
            deploys.give_up(turn, call, problems.UNCHECKED, transaction.now)

    return Change([identity], change, lambda _: None)
