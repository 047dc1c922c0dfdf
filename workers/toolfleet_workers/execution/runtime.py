"""What every claimed step may use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from toolfleet_workers.admission import Admission
from toolfleet_workers.execution.pacing import Pacing
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.hooks.loop import ToolLoop
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.scheduling.claims import Claim, ClaimedCall
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools import defaults
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.signatures import Arguments

if TYPE_CHECKING:
    from toolfleet_workers.execution.isolation import Children

T = TypeVar("T")


@dataclass(slots=True)
class Runtime:
    fleet: Fleet
    settings: Settings
    database: Database
    lease: Lease
    loop: ToolLoop
    hooks: Hooks
    admission: Admission
    pacing: Pacing
    children: "Children"
    #: Hands operations to the recorder, from any thread.
    record: Callable[..., None]

    def context(self, claim: Claim, claimed: ClaimedCall) -> Context:
        ctx = Context(claimed.actor, self.hooks.deps, claimed.ref, claimed.token.attempt)
        ctx.conversation, ctx.dry_run = claimed.conversation, claimed.dry_run
        ctx.pace = lambda limit: self.loop.submit(self.pacing.acquire(claim, limit))
        return ctx

    def arguments(self, claim: Claim, claimed: ClaimedCall) -> Arguments:
        """Raises `Refused` if the tool's schema has changed since admission and no longer takes them."""
        if claimed.loaded is None:
            claimed.loaded = loaded = defaults.load(claim.tool.signature, claimed.stored)
            claimed.secrets = claimed.secrets.with_loaded(loaded.values, loaded.text)
        return claimed.loaded

    async def query(self, function: Callable[..., T], *args: Any) -> T:
        """`function(tx, *args)`, off the loop."""

        def run() -> T:
            with self.database.direct() as tx:
                return function(tx, *args)

        return await self.hooks.in_thread(run)
