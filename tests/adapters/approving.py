import asyncio

from toolfleet_contracts import Actor

APPROVER = Actor(tenant="acme", id="boss", roles={"approver", "finance"})


async def approve_next(client):
    async with asyncio.timeout(60):
        while not (waiting := await client.approvals(APPROVER)):
            await asyncio.sleep(0.01)
    await client.approve(waiting[0].ref, approver=APPROVER)
