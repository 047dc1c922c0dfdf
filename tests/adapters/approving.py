import asyncio

from tests.support.turns import BOSS


async def approve_next(client):
    async with asyncio.timeout(60):
        while not (waiting := await client.approvals(BOSS)):
            await asyncio.sleep(0.01)
    await client.approve(waiting[0].ref, approver=BOSS)
