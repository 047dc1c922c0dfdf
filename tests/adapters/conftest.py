import asyncio
import os

import pytest
from pydantic import SecretStr

from toolfleet_contracts import FleetUnavailable, Image
from toolfleet_workers import Context, Deferred, Fleet, ToolError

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


@pytest.fixture
async def travel(effects):
    """A second fleet, whose write can be undone."""
    fleet = Fleet("travel")

    @fleet.tool
    def book(seat: int):
        """Book a seat."""
        if seat < 0:
            raise ToolError("NO_SEAT", "There is no such seat.")
        effects.append(("book", seat))
        return {"booked": seat}

    @book.undo
    def release(ctx, args, output):
        effects.remove(("book", args.seat))

    async with fleet.testing() as client:
        yield client


@pytest.fixture
async def bank(effects):
    """A third fleet, whose stored arguments differ from those sent: it adds defaults and masks secrets."""
    fleet = Fleet("bank")

    @fleet.tool(approval=lambda args: args.amount > 1000)
    def send(amount: int = 100, to: str = "card"):
        """Send money."""
        effects.append((amount, to))
        return {"to": to}

    @send.undo
    def take_back(ctx, args, output):
        effects.remove((args.amount, args.to))

    @fleet.tool
    def set_pin(pin: SecretStr):
        """Set the PIN."""
        effects.append(pin.get_secret_value())
        return {"set": True}

    @fleet.tool(repeatable=True)
    def ring():
        """Ring once."""
        effects.append("ring")
        return {}

    async with fleet.testing() as client:
        yield client


@pytest.fixture
async def carrier(effects):
    """A fourth fleet, whose write is deferred. Its effect is its completion token."""
    fleet = Fleet("carrier")

    @fleet.tool
    def ship(ctx: Context):
        """Ship."""
        effects.append(ctx.completion_token)
        raise Deferred

    async with fleet.testing() as client:
        yield client


@pytest.fixture
def outage(client, monkeypatch):
    """Call it, and no worker answers from then on."""

    async def silent(*args, **options):
        raise FleetUnavailable

    def begin():
        for method in ("specs", "attach", "run", "submit"):
            monkeypatch.setattr(client, method, silent)

    return begin


@pytest.fixture
def lose_replies(client, monkeypatch):
    """Call it with an error, and each turn runs but ends in that error."""

    def lose(error):
        run = client.run

        async def lost(*args, **options):
            await run(*args, **options)
            raise error

        monkeypatch.setattr(client, "run", lost)

    return lose


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    """Invokes a LangGraph graph, blocking or not."""

    async def invoke(app, given, config=None, **options):
        config = {"configurable": {"thread_id": "c"}} if config is None else config
        if request.param == "async":
            return await app.ainvoke(given, config, **options)
        return await asyncio.to_thread(app.invoke, given, config, **options)

    return invoke
