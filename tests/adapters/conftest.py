import os

import pytest

from toolfleet_contracts import Image
from toolfleet_workers import Context

# Before the frameworks are imported: none of them may reach the network.
os.environ |= {"PYDANTIC_AI_NO_VERSION_CHECK": "1", "LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}


@pytest.fixture
def effects():
    return []


@pytest.fixture
async def client(fleet, effects):
    """No tool has a key, so only the turn's identity stands between a resume and a second effect."""

    @fleet.tool
    def pay(ctx: Context, amount: int = 0):
        """Pay."""
        effects.append(("pay", amount))
        return {"paid": amount, "by": ctx.actor.id}

    @fleet.tool(approval=True)
    def refund(amount: int):
        """Refund."""
        effects.append(("refund", amount))
        return {"refunded": amount}

    @fleet.tool
    def wire():
        """Fail halfway."""
        effects.append(("wire", 0))
        raise ConnectionError

    @fleet.tool(effect="read")
    def photo():
        """Take a photo."""
        return Image.from_bytes(b"png")

    @fleet.tool(roles={"admin"})
    def wipe():
        """Wipe."""
        effects.append(("wipe", 0))

    async with fleet.testing() as client:
        yield client
