"""The mock service behind every tool. Each request waits until the scenario answers it."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from sqlalchemy import StaticPool, create_engine, event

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
    #: `read`, `write`, `undo`, or `start` for a job that ends later.
    verb: str
    ref: str
    tool: str
    actor: Actor
    arguments: dict
    #: The deploy whose code sent it.
    deploy: object
    idempotent: bool = False
    answer: asyncio.Future = None
    #: For `start`: the completion token, and how the job ended, once it has.
    token: str = None
    ended: str = None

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
        self.on_request = self.on_effect = self.on_job = None
        #: The request that started each job, by its ref.
        self.jobs = {}
        self.database, self._uncommitted = self._new_database(), None

    def stands(self, ref):
        return ref in self.effects and not self.reversals[ref]

    def in_flight(self, ref):
        return any(request.ref == ref for request in (*self.waiting, *self.open_jobs))

    @property
    def open_jobs(self):
        return [job for job in self.jobs.values() if not job.ended]

    def start_job(self, request):
        if self.jobs.get(request.ref) is not request:
            self.on_job(request)
            self.jobs[request.ref] = request

    def end_job(self, job, how):
        job.ended = how
        if how == "done":
            self.on_effect(job)
            self.effects[job.ref] = job

    def poll(self, ref):
        if self.blind:
            raise ConnectionError
        if self.jobs[ref].ended in ("declined", "stopped"):
            raise ToolError("DECLINED", "Declined.")
        return {"receipt": ref} if self.jobs[ref].ended else None

    def cancel(self, ref):
        if not self.jobs[ref].ended and self._chance.random() < 0.7:
            self.end_job(self.jobs[ref], "stopped")
        if self.blind:
            raise ConnectionError
        return self.jobs[ref].ended == "stopped"

    def write_row(self, request):
        """Writes in a transaction of `database`. That takes effect if and when the transaction commits."""
        self.on_request(request)
        self._uncommitted = request
        if error := ANSWERS[self._chance.choices(list(ANSWERS), [12, 3, 1, 1, 1])[0]][1]:
            raise error("it")
        return {"receipt": request.ref}

    def _new_database(self):
        engine = create_engine("sqlite://", poolclass=StaticPool)
        event.listen(engine, "rollback", lambda _: setattr(self, "_uncommitted", None))

        def commit(connection):
            request, self._uncommitted = self._uncommitted, None
            mishap = request and self._chance.choices([None, "fails", "seems to fail"], [6, 1, 1])[0]
            connection.rollback() if mishap == "fails" else connection.commit()
            if request and mishap != "fails":
                self.on_effect(request)
                self.effects[request.ref] = request
            if mishap:
                raise ConnectionError

        engine.dialect.do_commit = commit
        return engine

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
        done = {"write": self.effects, "undo": +self.reversals}.get(request.verb, ())
        if request.verb == "start":
            if takes_effect:
                self.start_job(request)
            elif self.jobs.get(request.ref) is request:  # the job began before this answer
                error = ConnectionError
        elif request.idempotent and request.ref in done:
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
