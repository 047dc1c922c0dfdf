"""Waiting for a rate: for a claim's own entry, and for a handler's further requests."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future

from toolfleet_workers.hooks.loop import Loop
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.ledger import holds
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.scheduling.claims import Claim, Grant, Rate
from toolfleet_workers.scheduling.limits.rate_stores import Rates
from toolfleet_workers.tools.limit import Limit

#: A running handler reserves further ahead than a claim does, so that it goes before calls that have no slot yet.
_HORIZON = 1.0
GRANT_TRIES = 3


class Pacing:
    def __init__(self, rates: Rates | None, database: Database, hooks: Hooks, loop: Loop) -> None:
        self._loop = loop
        self._rates = rates
        self._database = database
        self._hooks = hooks

    async def wait_for(self, grant: Grant) -> bool:
        """Waits until it is time to enter. Returns False if the grant keeps expiring."""
        for _ in range(GRANT_TRIES):
            await grant.wait()
            if not grant.expired:
                return True
        return False

    def acquire(self, claim: Claim, only: Limit | None) -> Future[None]:
        """Implements `ctx.acquire`: the future is done once one more request is within the limits, or `only` one."""
        return self._loop.submit(self._acquire(claim, only))

    async def _acquire(self, claim: Claim, only: Limit | None) -> None:
        limits = [(limit, name) for limit, name in claim.limits if only is None or limit.name == only.name]
        if only and not limits:
            raise ValueError(f"{only.name!r} is not among the limits of {claim.tool.name!r}.")
        rates = [Rate.of(limit, name) for limit, name in limits if limit.interval]
        while limits:
            wait = await self._hooks.in_thread(self._paused_for, [name for _, name in limits])
            if not wait and not (rates and self._rates):
                return
            if not wait and self._rates:
                ((grants, _, wait),) = await self._hooks.in_thread(self._rates.reserve, [(rates, 1)], _HORIZON)
                if grants and await self.wait_for(grants[0]):
                    return
            await asyncio.sleep(wait)

    def _paused_for(self, names: Sequence[str]) -> float:
        try:
            with self._database.direct() as tx:
                return max(holds.paused_for(tx, names).values(), default=0.0)
        except LedgerUnavailable:
            return 0.0  # the rate still holds, and a call that is under way is better finished
