"""The upstream of the chaos runs. A write without an idempotency key that arrives twice is applied twice."""

import asyncio
from collections import Counter, defaultdict

from tests.support.upstream import Upstream


class Bank(Upstream):
    """A mock bank.

    The suffix of an operation's name says how it behaves: `ok`, `declined`, or on its first request only, `busy` or
    `silent`.
    """

    def __init__(self):
        self.effects = Counter()
        self.reversals = Counter()
        self.requests = 0
        #: For each idempotency key, the different lists of operations that came under it.
        self.under_key = defaultdict(set)
        self._seen = Counter()
        self._answers = {}
        self._jobs, self._running = {}, set()
        #: An `AsyncClient`, through which it calls back.
        self.client = None

    async def handle(self, request):
        self.requests += 1
        names, verb = request["names"], request["verb"]
        if verb == "find":
            return {name: self.effects[name] > 0 for name in names}
        if verb == "job":
            return {name: self._jobs.get(name) for name in names}
        await asyncio.sleep(0.02)
        self._seen.update(names)
        first = [name for name in names if self._seen[name] == 1]
        if verb == "reverse":
            self.reversals.update(names)
            return dict.fromkeys(names, "ok")
        if any(name.endswith("busy") for name in first):
            return dict.fromkeys(names, "busy")
        if verb == "book":
            self._running.add(asyncio.create_task(self._do_job(names[0], request["token"])))
            await asyncio.sleep(30 if any(name.endswith("silent") for name in first) else 0.05)
            return dict.fromkeys(names, "booked")
        key = request.get("key")
        if key:
            self.under_key[key].add(tuple(sorted(names)))
        if not key or key not in self._answers:
            self._answers[key] = {name: "declined" if name.endswith("declined") else "ok" for name in names}
            if verb == "write":
                self.effects.update(name for name, answer in self._answers[key].items() if answer == "ok")
        answers = self._answers[key]
        await asyncio.sleep(30 if any(name.endswith("silent") for name in first) else 0.05)
        return answers

    async def _do_job(self, name, token):
        """A job ends before or after the answer that starts it. Given a token, it calls back twice."""
        await asyncio.sleep(0.01 if self.requests % 3 == 0 else 0.5)
        self._jobs[name] = "declined" if name.endswith("declined") else "ok"
        self.effects[name] += self._jobs[name] == "ok"
        for _ in range(2 if token else 0):
            await (
                self.client.complete(token, name)
                if self._jobs[name] == "ok"
                else self.client.fail(token, "DECLINED", name)
            )
            await asyncio.sleep(2)
