"""What every claimed step may use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from toolfleet_workers.admission import Admission
from toolfleet_workers.dispatch.claims import Claim, Member
from toolfleet_workers.dispatch.lease import Lease
from toolfleet_workers.execution.hooks import Hooks
from toolfleet_workers.execution.loop import ToolLoop
from toolfleet_workers.execution.pacing import Pacing
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.ledger.database import Database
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

    def context(self, claim: Claim, member: Member) -> Context:
        ctx = Context(member.actor, self.hooks.deps, member.ref, member.ticket.attempt)
        ctx.conversation, ctx.dry_run = member.conversation, member.dry_run
        ctx.pace = lambda limit: self.loop.submit(self.pacing.acquire(claim, limit))
        return ctx

    def arguments(self, claim: Claim, member: Member) -> Arguments:
        """Raises `Refused` if the tool's schema has changed since admission and no longer takes them."""
        if member.loaded is None:
            member.loaded = loaded = defaults.load(claim.tool.signature, member.stored)
            member.secrets = member.secrets.with_loaded(loaded.values, loaded.text)
        return member.loaded

    async def query(self, function: Callable[..., T], *args: Any) -> T:
        """`function(tx, *args)`, off the loop."""

        def run() -> T:
            with self.database.direct() as tx:
                return function(tx, *args)

        return await self.hooks.in_thread(run)
