"""Tools beside the bank's, whose calls expire, are refused, undone, deferred and contradicted."""

import html
import re
import threading
from decimal import Decimal

from pydantic import BaseModel, SecretStr

from toolfleet_workers import Batch, BatchItem, Context, Deferred, Limit, Retry, ToolError


class Letter(BaseModel):
    to: str


class Office:
    def __init__(self, fleet):
        self.tokens, self.keys, self.may_end = {}, [], threading.Event()
        self.remitted = []

        @fleet.tool(approval=True, approvers={"finance"}, approvals_needed=lambda args: args.needs, editable=True)
        async def pay(amount: int, needs: int = 1) -> int:
            """Pay."""
            return amount

        @pay.check
        async def is_small(ctx, args):
            if args.amount > 1000:
                raise ToolError("TOO_MUCH", "That is over the limit.")

        @fleet.tool(approval=True, approvers={"finance"}, approval_ttl=0.05)
        async def waive() -> None:
            """Be approved at once, or not at all."""

        @fleet.tool(approval=True, approvers={"finance"}, editable={"amount", "to", "memo", "pin"})
        async def remit(amount: Decimal, to: str, memo: str, pin: SecretStr, bank: str = "b") -> None:
            """Note what the handler was given."""
            self.remitted.append((amount, to, memo, pin.get_secret_value()))

        @fleet.tool(confirm=True)
        async def close_account(name: str) -> None:
            """Ask its own user first."""

        @fleet.tool(approval=True, approvers={"finance"}, limits=[Limit("till", rate="100/s")])
        async def tip() -> None:
            """Be far below a rate."""

        @fleet.tool(timeout=0.2, key="{to}")
        def dawdle(to: str) -> str:
            """Outlive the timeout."""
            self.may_end.wait(30)
            return "sent"

        @fleet.tool(key="{parcel}")
        async def ship(ctx: Context, parcel: str) -> None:
            """Start work that ends later."""
            self.tokens[parcel], ctx.request_id = ctx.completion_token, f"req-{parcel}"
            raise Deferred(job=f"job-{parcel}", within=600)

        @fleet.tool
        async def reserve(item: str) -> str:
            """Set stock aside."""
            if item == "none":
                raise ToolError("NO_STOCK", "There is none.")
            return item

        @ship.undo
        async def recall(ctx, args, output):
            pass

        @reserve.undo
        async def release(ctx, args, output):
            if args.item == "lost":
                raise ConnectionError

        @fleet.tool(effect="read", limits=[Limit("door", concurrency=1, per="tenant")])
        async def knock(ctx: Context) -> int:
            """Succeed at the second attempt."""
            if ctx.attempt == 1:
                raise Retry(after=0.02)
            return ctx.attempt

        @fleet.tool(batch=Batch(size=2, wait=5), resource="{to}")
        async def post(ctx: Context, calls: list[BatchItem[Letter]]):
            """Send two letters at once, and lose the answer."""
            self.keys.append(ctx.idempotency_key)
            raise ConnectionError


def read(response, start="<main"):
    """The words of a page, from `start` on."""
    markup = response.text[response.text.index(start) :].replace("<wbr>", "")
    return " ".join(html.unescape(re.sub(r"</?(bdi|a|b|code|time)\b[^>]*>|(<[^>]*>)", _gap, markup)).split())


def _gap(tag):
    return " " if tag[2] else ""
