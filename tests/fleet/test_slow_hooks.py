"""A tenant whose `authorize` is slow holds up nobody else."""

import asyncio

from tests.apps.counter import entries
from tests.support.servers import wait_until
from tests.support.turns import STRANGER, call, where
from toolfleet_workers.hosting.celery_internals import PREFETCH
from toolfleet_workers.intake.in_flight import ROOM


async def test_turns_that_wait_for_hooks_let_others_pass_and_are_each_judged_and_run(deploy, broker_url):
    fleet = deploy("tests.apps.counter:fleet", broker_url, TOOLFLEET_HOOK_TIMEOUT_SECONDS=120)
    fleet.worker()
    client, waiting = fleet.client(patience_seconds=120).aio, []

    def send(name):
        waiting.append(asyncio.create_task(client.run([call("guarded", name=name)], **where(timeout=120))))

    for number in range(PREFETCH + 1):  # each turn goes in its own message
        send(f"apart-{number}")
        await asyncio.to_thread(wait_until, lambda: len(entries(fleet.folder)) == len(waiting))
    for number in range(2 * ROOM):
        send(f"together-{number}")
    await asyncio.sleep(0)
    assert (await client.run([call("read", name="other")], **where(actor=STRANGER))).outcome == "complete"
    (fleet.folder / "authorized").touch()
    assert {turn.outcome for turn in await asyncio.gather(*waiting)} == {"complete"}
    assert sum(entry["tool"] == "guarded" for entry in entries(fleet.folder)) == len(waiting)
