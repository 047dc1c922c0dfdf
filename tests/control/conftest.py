import asyncio

import pytest

from tests.support.servers import wait_until
from toolfleet_workers import Context, ToolError
from toolfleet_workers.ledger import controls
from toolfleet_workers.scheduling import poller
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.operating import Operations


class Bank:
    """`how` says what becomes of a call. While it is not `open`, calls that enter stay."""

    def __init__(self):
        self.entered, self.open, self.down = [], True, False

    async def pay(self, ctx: Context, n: int = 0, amount: float = 10, how: str = "ok"):
        """Pay."""
        self.entered.append(n)
        while not self.open:
            await asyncio.sleep(0.005)
        if how == "declined":
            raise ToolError("DECLINED", "No.")
        if how == "lost" or self.down:
            raise ConnectionError
        return amount


@pytest.fixture
def bank(monkeypatch):
    monkeypatch.setattr(poller, "POLL_EVERY", 0.05)
    bank = Bank()
    yield bank
    bank.open = True


class Operator:
    """Uses the controls from outside the worker, and waits until that has heard of each change."""

    def __init__(self, start, fleet):
        self._start, self._fleet = start, fleet

    def __getattr__(self, name):
        def use(*arguments):
            worker = self._start.embedded.worker
            operations = Operations(worker.database, self._fleet.registry, worker.settings, Caller.operating("ops"))
            answer = getattr(operations, name)(*arguments)
            newest = max([0, *(each.id for each in worker.database.query(controls.history, self._fleet.name, 1))])
            wait_until(lambda: worker.registry.controls.version == newest)
            return answer

        return use


@pytest.fixture
def operator(start, fleet):
    return Operator(start, fleet)
