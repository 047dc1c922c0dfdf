"""A fleet with a tool for each thing that a client can do. A test opens a gate by creating its file."""

import asyncio
import os
from pathlib import Path

from toolfleet_workers import Context, Deferred, Fleet, ToolError


def build(name, folder):
    fleet = Fleet(name)

    @fleet.tool(effect="read")
    async def echo(text: str = "") -> str:
        """Echo."""
        return text

    @fleet.tool(effect="read", timeout=120)
    async def held(gate: str) -> str:
        """Answer once the gate is open."""
        while not os.path.exists(Path(folder, gate)):  # noqa: ASYNC240
            await asyncio.sleep(0.01)
        return gate

    @fleet.tool(roles={"admin"})
    def wipe() -> None:
        """Wipe."""

    @fleet.tool(approval=True, approvers={"finance"}, editable=True)
    def refund(amount: int) -> int:
        """Pay back."""
        return amount

    @fleet.tool(confirm=True)
    def close_account(name: str) -> str:
        """Close an account."""
        return name

    @fleet.tool
    def wire(to: str) -> None:
        """Send money, and lose the answer."""
        raise ConnectionError

    @fleet.tool
    def ship(ctx: Context, parcel: str) -> None:
        """Ship, and leave the completion token in a file."""
        Path(folder, parcel).write_text(ctx.completion_token)
        raise Deferred

    @fleet.tool(effect="idempotent")
    async def mail(to: int) -> None:
        """Send a letter."""
        if to == 3 and not os.path.exists(Path(folder, "addresses")):  # noqa: ASYNC240
            raise ToolError("NO_ADDRESS", "There is no address on file.")

    @fleet.bulk(mail)
    def mail_all(count: int):
        """Send many."""
        yield [{"to": to} for to in range(count)]

    return fleet


fleet = build(os.environ.get("FLEET", "conformance"), os.environ.get("FOLDER", "."))
