"""Where messages arrive. None, however malformed, gets further than being set aside and counted."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from pydantic import ValidationError

from toolfleet_contracts import FleetError, InvalidRequest
from toolfleet_contracts import messages as wire
from toolfleet_contracts.messages import Failure, Header, Reply
from toolfleet_producers.broker import envelope
from toolfleet_workers.execution.runtime import Runtime
from toolfleet_workers.intake.admission_hooks import AdmissionHooks
from toolfleet_workers.intake.in_flight import Countdown, InFlightLimit
from toolfleet_workers.ledger import audit, notices
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.observer import Observer, Place
from toolfleet_workers.replies import Replies
from toolfleet_workers.scheduling.operations import Change
from toolfleet_workers.scheduling.transaction import Operation
from toolfleet_workers.service import commands, queries
from toolfleet_workers.service.commands import Answer, Done

#: A request that nobody has taken after this many hops is dropped. Its producer still has it.
MAX_HOPS = 25
_HOP_PAUSE = 0.04


class RequestRouter:
    def __init__(self, runtime: Runtime, replies: Replies, observer: Observer, on_wake: Callable[[], None]) -> None:
        self._runtime = runtime
        self._fleet = runtime.fleet
        self._replies = replies
        self._observer = observer
        self._on_wake = on_wake
        self._readers = ThreadPoolExecutor(4, "toolfleet-lookup")
        self._in_flight = InFlightLimit()
        self._admission_hooks = AdmissionHooks(runtime)

    def close(self) -> None:
        self._in_flight.close()
        self._readers.shutdown(wait=False, cancel_futures=True)

    def receive(self, task: object, body: bytes | str, acknowledge: Callable[[], None]) -> None:
        """`acknowledge` is called once, from any thread."""
        if task == wire.WAKE_TASK:
            self._on_wake()
            acknowledge()
            return
        try:
            header, payloads = envelope.unwrap(body)
        except (ValueError, TypeError):
            self.dead_letter("unreadable", body, acknowledge)
            return
        if task != wire.REQUESTS_TASK or not payloads:
            self.dead_letter("unknown task" if payloads else "empty", body, acknowledge)
        elif header.version != wire.VERSION:
            self._forward(header, payloads, "unknown version", acknowledge)
        else:
            self._in_flight.let_in(payloads, acknowledge, partial(self._take_all, header, payloads))

    def dead_letter(self, reason: str, body: object, then: Callable[[], None] = lambda: None) -> None:
        text = body.decode(errors="replace") if isinstance(body, bytes) else str(body)
        self._observer.dead_letter(reason)
        self._read(lambda tx: audit.dead_letter(tx, self._fleet.name, reason, text), lambda _: then())

    def _take_all(self, header: Header, payloads: Sequence[str], finished: Callable[[], None]) -> None:
        # All are parsed before any is screened: the processor's caches make that a sixth faster.
        requests = []
        for payload in payloads:
            try:
                requests.append((payload, wire.REQUEST.validate_json(payload)))
            except ValidationError as error:
                self._refuse_malformed(header, payload, error, finished)
        operations = [self._take(header, payload, request, finished) for payload, request in requests]
        self._runtime.record(*filter(None, operations))

    def _take(
        self, header: Header, payload: str, request: wire.Request, finished: Callable[[], None]
    ) -> Operation | None:
        """Start on one request. Returns its operation, if it has one already."""
        done = partial(self._answer, header.reply_to, request.id, finished)
        try:
            if request.kind != "submit":
                return self._serve(header, request, done)
            for call in request.calls:
                if not self._fleet.find(call.name):
                    self._read(partial(self._admit_or_forward, header, payload, request, done), _only_errors(done))
                    return None
            return self._admit(header, request, done)
        except Exception as error:
            done(error)
            return None

    def _serve(self, header: Header, request: wire.Request, done: Done) -> Operation | None:
        fleet = self._fleet.name
        match request:
            case wire.Watch() | wire.Cancel():
                return _ending_in(commands.about_turn(fleet, request, header.reply_to), done)
            case wire.Decide():
                return _ending_in(commands.decision(self._fleet, request), done)
            case wire.ListTools():
                tools = [tool.spec() for tool in self._fleet.tools.values() if tool.visible_to(request.actor)]
                done(Reply(id=request.id, tools=tools))
            case wire.Received():
                self._read(lambda tx: notices.clear(tx, fleet, request.deliveries, request.reply_queue), done)
            case wire.RetryFailed():
                self._read(partial(self._retry_failed, header, request, done), _only_errors(done))
            case wire.ListApprovals() | wire.GetCall() | wire.GetProgress() | wire.ListItems():
                self._read(lambda tx: queries.answer(tx, self._fleet, request), done)
        return None

    def _admit(self, header: Header, request: wire.Submit, done: Done, retry_of: str | None = None) -> Operation | None:
        if not request.calls:
            raise InvalidRequest("The turn has no calls.")
        admission = self._runtime.admission
        draft = admission.validate(request)
        draft.watcher = [header.reply_to, request.id] if header.reply_to else None
        if retry_of:
            draft.calls[0].policy["retry_of"], draft.calls[0].key = retry_of, None
        if not admission.needs_hooks(draft):
            return commands.Admit(draft, done)
        answer = partial(self._answer, header.reply_to, request.id, lambda: None)
        self._admission_hooks.start(draft, answer, leave=lambda: done(None))
        return None

    def _admit_or_forward(self, header: Header, payload: str, request: wire.Submit, done: Done, tx: Tx) -> None:
        """In a rolling deploy, a tool that this worker lacks may be new."""
        lacking = {call.name for call in request.calls if not self._fleet.find(call.name)}
        known = {call.name for call in request.calls} - lacking
        peers = [set(peer.tools) for peer in self._runtime.lease.refresh_peers(tx)]
        if any(lacking & tools and known <= tools for tools in peers):
            self._forward(header, [payload], None, lambda: done(None))
        elif operation := self._admit(header, request, done):
            self._runtime.record(operation)

    def _retry_failed(self, header: Header, request: wire.RetryFailed, done: Done, tx: Tx) -> None:
        submit, ref = queries.retry_of(tx, self._fleet.name, request)
        if operation := self._admit(header, submit, done, retry_of=ref):
            self._runtime.record(operation)

    def _forward(self, header: Header, payloads: Sequence[str], reason: str | None, then: Callable[[], None]) -> None:
        async def later() -> None:
            await asyncio.sleep(_HOP_PAUSE)
            self._replies.forward(header, payloads)
            then()

        if header.hops < MAX_HOPS:
            self._runtime.loop.submit(later())
        elif reason:
            countdown = Countdown(len(payloads), then)
            for payload in payloads:
                self.dead_letter(reason, payload, countdown.tick)
        else:
            then()

    def _refuse_malformed(
        self, header: Header, payload: str, error: ValidationError, finished: Callable[[], None]
    ) -> None:
        faults = error.errors(include_input=False)
        if faults[0]["type"] == "union_tag_invalid":
            self._forward(header, [payload], "unknown request", finished)
            return
        with contextlib.suppress(ValidationError):
            told = "; ".join(f"{'.'.join(map(str, fault['loc'][1:]))}: {fault['msg']}" for fault in faults[:10])
            failure = Failure(error=InvalidRequest.__name__, message=told)
            self._replies.reply(header.reply_to, Reply(id=wire.Asked.model_validate_json(payload).id, failure=failure))
        self.dead_letter("malformed request", payload, finished)

    def _read(self, query: Callable[[Tx], Reply | None], done: Done) -> None:
        def run() -> None:
            answer: Answer
            try:
                with self._runtime.database.direct() as tx:
                    answer = query(tx)
            except Exception as error:
                answer = error
            done(answer)

        with contextlib.suppress(RuntimeError):  # shutting down; the message goes back to its queue
            self._readers.submit(run)

    def _answer(self, reply_to: str | None, request_id: str, finished: Callable[[], None], answer: Answer) -> None:
        try:
            if answer is None:
                return
            if isinstance(answer, FleetError):
                answer = Reply(id=request_id, failure=Failure(error=type(answer).__name__, message=str(answer)))
            elif isinstance(answer, Exception) and not isinstance(answer, LedgerUnavailable):
                self._observer.raised(answer, Place("intake"))
                message = f"The worker failed on this request ({type(answer).__name__}); see its log."
                answer = Reply(id=request_id, failure=Failure(error=FleetError.__name__, message=message))
            if isinstance(answer, Reply):  # without the ledger there is none, and the producer asks again
                self._replies.reply(reply_to, answer)
        finally:
            finished()


def _ending_in(change: Change[Reply], done: Done) -> Operation:
    def finish(outcome: Future[Reply]) -> None:
        error = outcome.exception()
        done(error if isinstance(error, Exception) else outcome.result())

    change.outcome.add_done_callback(finish)
    return change


def _only_errors(done: Done) -> Done:
    """For a query that passes `done` on itself."""
    return lambda answer: done(answer) if answer is not None else None
