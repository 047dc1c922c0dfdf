"""The orchestrator of a chaos run. After a restart it sends again every turn whose results it has not stored."""

import asyncio
import json
import os
import sys

from tests.chaos import sabotage
from tests.chaos.workload import plan
from toolfleet_contracts import Actor, NotAllowed
from toolfleet_producers import AsyncClient

RESULTS = "results.jsonl"
#: The name of the file that says how many turns may be sent so far.
ALLOWANCE = "allowance"
AT_ONCE = 30


def stored(folder):
    """The first results that the orchestrator got for each turn."""
    return {record["number"]: record["results"] for record in map(json.loads, whole_lines(folder))}


def whole_lines(folder):
    """There is one for each turn that has results."""
    lines = (folder / RESULTS).read_text().splitlines() if (folder / RESULTS).exists() else []
    return [line for line in lines if line.endswith("]}")]


async def send(client, planned, file):
    only_reads = all(call.name == "read" for call in planned.calls)
    turn = await (client.run(planned.calls, **planned.options) if only_reads else submit_and_approve(client, planned))
    results = [result.to_dict() for result in turn.results]
    os.write(file, f"\n{json.dumps({'number': planned.number, 'results': results})}\n".encode())


async def submit_and_approve(client, planned):
    handle = await client.submit(planned.calls, **planned.options)
    for result in (await handle.result()).results:
        if result.status == "pending_approval" and result.tool == "approved" and not result.duplicate:
            try:
                await client.approve(
                    result.ref, approver=Actor(tenant=planned.actor.tenant, id="boss", roles={"approver"})
                )
            except NotAllowed:  # the call's turn has stopped in the meantime
                continue
    return await handle.result(until="decided")


async def main(seed, calls):
    sabotage.repeat_messages()
    folder, room = sabotage.FOLDER, asyncio.Semaphore(AT_ONCE)
    done, file = stored(folder), os.open(folder / RESULTS, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    async with AsyncClient(os.environ["FLEET"], patience_seconds=600) as client, asyncio.TaskGroup() as tasks:
        for planned in plan(seed, calls):
            if planned.number not in done:
                while planned.number >= int((folder / ALLOWANCE).read_text() or 0):
                    await asyncio.sleep(0.02)
                await room.acquire()
                tasks.create_task(send(client, planned, file)).add_done_callback(lambda _: room.release())


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
