"""Where a worker's messages arrive. Each request is routed, and a malformed one becomes a dead letter."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pydantic import ValidationError

from toolfleet_contracts import FleetError, InvalidRequest
from toolfleet_contracts import messages as wire
from toolfleet_contracts.messages import Failure, Header, Reply
from toolfleet_producers.broker import envelope, sealing
from toolfleet_producers.encryption import Undecryptable
from toolfleet_workers.admission import Admission
from toolfleet_workers.drafts import Draft
from toolfleet_workers.fault_points import FaultPoint, reach
from toolfleet_workers.hooks.runner import Hooks
from toolfleet_workers.intake import requests
from toolfleet_workers.intake.admission_hooks import AdmissionHooks
from toolfleet_workers.intake.edits import Edits
from toolfleet_workers.intake.in_flight import Countdown, InFlightLimit
from toolfleet_workers.ledger import audit, fleet_secrets, notices, releases
from toolfleet_workers.ledger.database import Database, LedgerUnavailable
from toolfleet_workers.observer import Place
from toolfleet_workers.observing.observers import Observers
from toolfleet_workers.replies import Replies
from toolfleet_workers.scheduling.lease import Lease
from toolfleet_workers.scheduling.scheduler import Scheduler
from toolfleet_workers.scheduling.transaction import Operation
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.queries import Queries
from toolfleet_workers.service.submission import Answer, Done, retry_of_failed_items
from toolfleet_workers.tools.completion_tokens import CompletionTokens
from toolfleet_workers.tools.registry import Registry

#: A request that no worker has taken after being forwarded this often is dropped. Its producer sends it again.
MAX_HOPS = 25
_HOP_PAUSE = 0.04
#: The most seconds for which a list of tools may lag behind the ledger, while that answers.
_CATALOG_AGE = 0.05


class RequestRouter:
    def __init__(
        self,
        registry: Registry,
        database: Database,
        lease: Lease,
        hooks: Hooks,
        admission: Admission,
        tokens: CompletionTokens,
        scheduler: Scheduler,
        replies: Replies,
        observers: Observers,
    ) -> None:
        self._registry = registry
        self._database = database
        self._lease = lease
        self._loop = hooks.worker_loop
        self._admission = admission
        self._tokens = tokens
        self._scheduler = scheduler
        self._replies = replies
        self._keyring, self._intake = replies.broker.keyring, replies.broker.intake().name
        self._observers = observers
        self._query_threads = ThreadPoolExecutor(4, "toolfleet-query")
        self._in_flight = InFlightLimit(observers)
        self._edits = Edits(registry, admission.settings, database, hooks, admission, scheduler.submit)
        self._signatures = None
        if admission.settings.refuse_broker_approvals:
            self._signatures = database.query(fleet_secrets.approval_signatures, registry.name)
        self._admission_hooks = AdmissionHooks(hooks, admission, scheduler.submit)

    def held_for(self) -> float:
        """Returns for how long the oldest message that has been routed has gone unacknowledged."""
        return self._in_flight.held_for()

    def close(self) -> None:
        self._in_flight.close()
        self._query_threads.shutdown(wait=False, cancel_futures=True)

    def receive(self, task: object, body: bytes | str, acknowledge: Callable[[], None], is_new: bool = False) -> None:
        """Takes one message. `acknowledge` is called once, from any thread, when its requests are dealt with.

        is_new: the broker has not delivered it before, and it comes from another process.
        """
        if task == wire.WAKE_TASK:
            self._scheduler.poll_now()
            acknowledge()
            return
        try:
            header, payloads = envelope.unwrap(sealing.unseal(self._keyring, self._intake, body))
        except Undecryptable:
            self._replies.refuse_key(sealing.sender_of(body))
            self.dead_letter("other encryption keys", "", acknowledge)
            return
        except (ValueError, TypeError):
            self.dead_letter("unreadable", body, acknowledge)
            return
        if task != wire.REQUESTS_TASK or not payloads:
            self.dead_letter("unknown task" if payloads else "empty", body, acknowledge)
        elif header.version != wire.VERSION:
            self._forward(header, payloads, "unknown version", acknowledge)
        else:
            self._in_flight.let_in(payloads, acknowledge, partial(self._route_all, header, payloads, is_new))

    def dead_letter(self, reason: str, body: object, then: Callable[[], None] = lambda: None) -> None:
        text = body.decode(errors="replace") if isinstance(body, bytes) else str(body)
        self._observers.dead_letter(reason)
        store = partial(self._database.query, audit.dead_letter, self._registry.name, reason, text)
        self._in_thread(store, lambda _: then())

    def _route_all(self, header: Header, payloads: Sequence[str], is_new: bool, finished: Callable[[], None]) -> None:
        # All requests are parsed before any is validated, which the processor's caches make a sixth faster.
        parsed = []
        for payload in payloads:
            try:
                parsed.append((payload, wire.REQUEST.validate_json(payload)))
            except ValidationError as error:
                self._refuse_malformed(header, payload, error, finished)
        operations = [self._route(header, payload, request, is_new, finished) for payload, request in parsed]
        self._scheduler.submit(*filter(None, operations))

    def _route(
        self, header: Header, payload: str, request: wire.Request, is_new: bool, finished: Callable[[], None]
    ) -> Operation | None:
        """Starts on one request. Returns its operation, unless it needs none or will submit its own later."""
        done = partial(self._answer, header.reply_to, request.id, finished)
        try:
            if request.kind != "submit":
                return self._serve(header, request, done)
            for call in request.calls:
                if not (self._registry.find(call.name) or self._admission.listing_of(call.name)):
                    self._in_thread(partial(self._admit_or_forward, header, payload, request, done), _on_error(done))
                    return None
            return self._admit(header, request, done, is_new=is_new)
        except Exception as error:
            done(error)
            return None

    def _serve(self, header: Header, request: wire.Request, done: Done) -> Operation | None:
        registry, database = self._registry, self._database
        requests.require_signature(self._signatures, request)
        match request:
            case wire.Watch() | wire.Cancel() | wire.Decide() | wire.Confirm() | wire.Resolve():
                return requests.operation_for(registry.name, request, header.reply_to, done)
            case wire.ListApprovals() | wire.GetCall() | wire.GetProgress() | wire.ListItems():
                self._in_thread(partial(requests.answer, database, registry, request), done)
            case wire.Edit():
                self._loop.submit(self._edit(header, request, done))
            case wire.Complete():
                return requests.completion(self._tokens, request, done)
            case wire.GetEvents():
                submit = self._scheduler.submit
                self._in_thread(partial(requests.events, database, registry, request, header.reply_to, submit), done)
            case wire.ListTools():
                self._in_thread(partial(self._list_tools, request), done)
            case wire.Received():
                received = (registry.name, request.deliveries, request.reply_queue)
                self._in_thread(partial(database.query, notices.clear, *received), done)
            case wire.RetryFailed():
                self._in_thread(partial(self._retry_failed, header, request, done), _on_error(done))
        return None

    def _admit(
        self, header: Header, request: wire.Submit, done: Done, retry_of: str | None = None, is_new: bool = False
    ) -> Operation | None:
        """Validates a turn, and returns the operation that records it. If hooks must run first, it returns None."""
        reach(FaultPoint.TURN_RECEIVED, request)
        if not request.calls:
            raise InvalidRequest("The turn has no calls.")
        validate = partial(self._validate, header.reply_to, retry_of, is_new)
        answer = partial(self._answer, header.reply_to, request.id, _nothing)
        return self._admission_hooks.admit(request, header.reply_to, validate, done, answer)

    def _validate(self, reply_to: str | None, retry_of: str | None, is_new: bool, request: wire.Submit) -> Draft:
        draft = self._admission.validate(request)
        draft.watcher = [reply_to, request.id] if reply_to else None
        draft.is_first_copy = is_new
        if retry_of:
            draft.calls[0].policy["retry_of"], draft.calls[0].key = retry_of, None
        return draft

    def _admit_or_forward(self, header: Header, payload: str, request: wire.Submit, done: Done) -> None:
        """Handles a turn that names a tool which this worker has not heard of. Another may just have brought it."""
        peers = [set(peer.tools) for peer in self._database.query(self._lease.refresh_peers)]
        self._database.query(releases.refresh, self._registry)
        names = {call.name for call in request.calls}
        known = {name for name in names if self._registry.find(name) or self._admission.listing_of(name)}
        if any((names - known) & tools and known <= tools for tools in peers):
            self._forward(header, [payload], None, lambda: done(None))
        elif operation := self._admit(header, request, done):
            self._scheduler.submit(operation)

    async def _edit(self, header: Header, request: wire.Edit, done: Done) -> None:
        try:
            view = await self._edits.approve(request)
        except Exception as error:
            done(error)
        else:
            if view:
                done(Reply(id=request.id, calls=[view]))
            else:
                self._forward(header, [request.model_dump_json()], None, lambda: done(None))

    def _list_tools(self, request: wire.ListTools) -> Reply:
        if not self._registry.known.is_fresh(_CATALOG_AGE) and not self._scheduler.failing:
            with contextlib.suppress(LedgerUnavailable), self._database.direct(patience=1) as tx:
                releases.refresh(tx, self._registry)
        found = self._registry.specs_for(request.actor, request.tags, request.only, request.query, request.limit)
        return Reply(id=request.id, tools=found)

    def _retry_failed(self, header: Header, request: wire.RetryFailed, done: Done) -> None:
        queries = Queries(self._database, self._registry, Caller.of_actor(request.actor))
        submit, ref = retry_of_failed_items(queries, request)
        if operation := self._admit(header, submit, done, retry_of=ref):
            self._scheduler.submit(operation)

    def _forward(self, header: Header, payloads: Sequence[str], reason: str | None, then: Callable[[], None]) -> None:
        """Puts requests back on the queue. After too many hops they become dead letters, if `reason` is given."""

        async def later() -> None:
            await asyncio.sleep(_HOP_PAUSE)
            self._replies.forward(header, payloads)
            then()

        if header.hops < MAX_HOPS:
            self._loop.submit(later())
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
        if faults[0]["type"] == "union_tag_invalid":  # a newer worker may know this kind of request
            self._forward(header, [payload], "unknown request", finished)
            return
        with contextlib.suppress(ValidationError):
            message = "; ".join(f"{'.'.join(map(str, fault['loc'][1:]))}: {fault['msg']}" for fault in faults[:10])
            failure = Failure(error=InvalidRequest.__name__, message=message)
            self._replies.reply(header.reply_to, Reply(id=wire.Asked.model_validate_json(payload).id, failure=failure))
        self.dead_letter("malformed request", payload, finished)

    def _in_thread(self, work: Callable[[], Reply | None], done: Done) -> None:
        """Runs work that waits for the ledger, off the consumer's thread."""

        def run() -> None:
            answer: Answer
            try:
                answer = work()
            except Exception as error:
                answer = error
            done(answer)

        with contextlib.suppress(RuntimeError):  # the worker is stopping, so the message goes back to its queue
            self._query_threads.submit(run)

    def _answer(self, reply_to: str | None, request_id: str, finished: Callable[[], None], answer: Answer) -> None:
        try:
            if isinstance(answer, Reply):
                self._replies.reply(reply_to, answer)
            # Without the ledger there is no reply, and the producer asks again.
            elif answer is not None and not isinstance(answer, LedgerUnavailable):
                self._replies.reply(reply_to, Reply(id=request_id, failure=self._failure(answer)))
        finally:
            finished()

    def _failure(self, error: Exception) -> Failure:
        if isinstance(error, FleetError):
            return Failure.of(error)
        self._observers.raised(error, Place("intake"))
        message = f"The worker failed on this request ({type(error).__name__}); see its log."
        return Failure(error=FleetError.__name__, message=message)


def _nothing() -> None:
    pass


def _on_error(done: Done) -> Done:
    """Wraps `done` for work that calls it itself when it succeeds."""
    return lambda answer: done(answer) if answer is not None else None
