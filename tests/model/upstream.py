"""The mock service behind every tool. Each request waits until the scenario answers it."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from toolfleet_contracts import Actor
from toolfleet_workers import Retry, ToolError

#: For each kind of answer: whether the request takes effect, and the exception that the handler gets, if any.
ANSWERS = {
    "ok": (True, None),
    "declined": (False, lambda secret: ToolError("DECLINED", f"Declined {secret}.")),
    "busy": (False, lambda _: Retry(after=1)),
    "lost on the way there": (False, ConnectionError),
    "lost on the way back": (True, ConnectionError),
}


@dataclass(eq=False)
class Request:
    #: `read`, `write` or `undo`.
    verb: str
    ref: str
    tool: str
    actor: Actor
    arguments: dict
    #: The deploy whose code sent it.
    deploy: object
    idempotent: bool = False
    answer: asyncio.Future = None

    def __str__(self):
        return f"{self.verb} {self.tool}({self.arguments}) of {self.ref}"


class Upstream:
    def __init__(self, chance):
        self._chance = chance
        self.waiting = []
        #: `effects` has the write that took effect for each ref, and `reversals` counts how often each was undone.
        self.effects, self.reversals = {}, Counter()
        #: While `blind` is set, every read-back fails with a connection error.
        self.blind = self.closed = False
        self.on_request = self.on_effect = None

    def stands(self, ref):
        return ref in self.effects and not self.reversals[ref]

    def in_flight(self, ref):
        return any(request.ref == ref for request in self.waiting)

    async def send(self, request, cancellable=True):
        """Send a request and wait for its answer.

        If it is not cancellable, it outlives its timeout, as a thread does.
        """
        self.on_request(request)
        request.answer = asyncio.get_running_loop().create_future()
        self.waiting.append(request)
        while True:
            try:
                error = await asyncio.shield(request.answer)
                break
            except asyncio.CancelledError:
                if cancellable or self.closed:
                    if request in self.waiting and not self.closed:
                        self.answer(request, self._chance.choice(["lost on the way there", "lost on the way back"]))
                    raise
        if error:
            raise error
        return {"receipt": request.ref}

    def answer(self, request, how):
        self.waiting.remove(request)
        takes_effect, error = ANSWERS[how]
        done = {"write": self.effects, "undo": +self.reversals, "read": ()}[request.verb]
        if request.idempotent and request.ref in done:
            error = error if how.startswith("lost") else None
        elif takes_effect and request.verb != "read":
            self.on_effect(request)
            if request.verb == "write":
                self.effects[request.ref] = request
            else:
                self.reversals[request.ref] += 1
        request.answer.set_result(error and error(request.arguments.get("pin", "it")))

    def find(self, ref):
        if self.blind:
            raise ConnectionError
        return {"receipt": ref} if ref in self.effects else None
