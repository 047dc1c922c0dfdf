"""Waiting for a rate from the tool loop: for a claim's own entry, and for a handler's further requests."""

import asyncio
from collections.abc import Sequence

from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.ledger import holds
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.rates import Grant, Rate, Rates
from toolfleet_workers.tools.limit import Limit

#: Further ahead than claims reserve, so that a call that already has a slot goes before those that have none.
_HORIZON = 1.0


class Pacing:
    def __init__(self, rates: Rates | None, database: Database, hooks: Hooks) -> None:
        self._rates = rates
        self._database = database
        self._hooks = hooks

    async def enter(self, grant: Grant) -> bool:
        """Wait for the grant's time. False: give the claim back."""
        for _ in range(3):
            await grant.wait()
            if not grant.expired:
                return True
        return False

    async def acquire(self, claim: Claim, only: Limit | None) -> None:
        limits = [(limit, name) for limit, name in claim.limits if only is None or limit.name == only.name]
        if only and not limits:
            raise ValueError(f"{only.name!r} is not among the limits of {claim.tool.name!r}.")
        rates = [Rate(name, limit.interval, limit.burst) for limit, name in limits if limit.interval]
        while limits:
            wait = await self._hooks.in_thread(self._paused_for, [name for _, name in limits])
            if not wait and not (rates and self._rates):
                return
            if not wait and self._rates:
                grants, _, wait = await self._hooks.in_thread(self._rates.reserve, rates, 1, _HORIZON)
                if grants and await self.enter(grants[0]):
                    return
            await asyncio.sleep(wait)

    def _paused_for(self, names: Sequence[str]) -> float:
        try:
            with self._database.direct() as tx:
                return max(holds.paused_for(tx, names).values(), default=0.0)
        except LedgerUnavailable:
            return 0.0  # the rate still holds, and a call that is under way is better finished
