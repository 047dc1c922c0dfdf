"""The part of a transaction that tells breakers how attempts have ended."""

import logging
from collections.abc import Sequence

from toolfleet_workers.ledger import breakers
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import breakers as rules
from toolfleet_workers.lifecycle.attempts import AttemptOutcome
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.tools.limit import limit_of_count

log = logging.getLogger("toolfleet")


class BreakerNews:
    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self._ended: list[tuple[Claim, Sequence[AttemptOutcome]]] = []
        #: The counts whose breakers have opened, and those that let a call through again.
        self.opened: list[str] = []
        self.passable: list[str] = []

    def note(self, claim: Claim, outcomes: Sequence[AttemptOutcome]) -> None:
        if outcomes:
            self._ended.append((claim, outcomes))

    def save(self) -> None:
        """While an upstream is healthy, this only reads."""
        if not self._ended:
            return
        tx, ended = self._tx, self._ended
        news = [
            (name, limit.breaker, claim, outcomes)
            for claim, outcomes in ended
            for limit, name in claim.limits
            if limit.breaker
        ]
        failing = {name for name, _, _, outcomes in news if rules.is_failure(outcomes)}
        states = breakers.lock(tx, failing | breakers.read(tx, {name for name, *_ in news} - failing).keys())
        were_open = {name for name, state in states.items() if state.until}
        for name, breaker, claim, outcomes in news:
            if name in states:
                rules.record(states[name], breaker, claim.token, outcomes, tx.now)
        self.opened = [name for name, state in states.items() if state.until and name not in were_open]
        self.passable = [name for name in were_open if (states[name].until or 0) <= tx.now]
        breakers.save(tx, states.values())

    def log(self) -> None:
        for limit in dict.fromkeys(map(limit_of_count, self.opened)):
            log.warning("The breaker of the limit %s has opened.", limit)
