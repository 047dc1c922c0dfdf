"""The client: a model's response in, one result for each call out.

`Client` runs these same coroutines without an event loop. So, apart from `close` and `results`, they may await
only `Channel.request` and each other.
"""

import asyncio
import contextlib
import warnings
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, Self, TypedDict, TypeVar, Unpack

import orjson
from pydantic import ValidationError

from toolfleet_contracts import (
    Actor,
    CallView,
    InvalidRequest,
    Item,
    NextStep,
    Outcome,
    Progress,
    State,
    ToolSpec,
    Turn,
    formats,
    many_tools,
)
from toolfleet_contracts import messages as wire
from toolfleet_contracts.formats import Proposal
from toolfleet_contracts.formats.property_names import PropertyNames
from toolfleet_contracts.merge import Merge
from toolfleet_contracts.schemas import Schema
from toolfleet_contracts.text import storable
from toolfleet_producers.broker import Broker
from toolfleet_producers.broker_transport import BrokerTransport
from toolfleet_producers.channel import Channel, Transport
from toolfleet_producers.connecting import hide_secrets, transport_for
from toolfleet_producers.goals import Goal
from toolfleet_producers.handle import AsyncHandle, Until, stored_as, to_turn
from toolfleet_producers.process_channel import ProcessChannel
from toolfleet_producers.propagation import TracePropagator
from toolfleet_producers.proposing import Dependencies, output_as_json, propose
from toolfleet_producers.replies import value_or_raise
from toolfleet_producers.seen_versions import SeenVersions
from toolfleet_producers.settings import ClientSettings
from toolfleet_producers.tracing import DEFAULT_PROPAGATORS, current_trace

R = TypeVar("R", bound=wire.Asked)


class TurnOptions(TypedDict, total=False):
    #: `collect` (the default), `fail_fast`, `all_or_nothing` or `quorum(n)`.
    merge: str
    #: Seconds from admission, after which calls that have not started are cancelled.
    deadline: float | None
    #: Dependencies between the turn's calls, by position or id: `{2: [0, 1]}`.
    after: Dependencies | None
    #: Run the checks, the previews and the reads, and no write.
    dry_run: bool
    #: A durable queue that gets each result as it settles; see `results`.
    reply_queue: str | None
    #: The application's own small JSON for the turn, which tools get as `ctx.metadata` and the model never sees.
    metadata: dict[str, Any] | None
    #: Among the tenant's waiting calls, higher goes first. The default is 0.
    priority: int


class Narrowing(TypedDict, total=False):
    #: Only the tools that have one of these tags, and only those with these names.
    tags: Collection[str] | None
    only: Collection[str] | None
    #: What is to be done, in plain words. The best matches come first: 10 of them, unless `limit` is given.
    query: str | None
    limit: int | None


class AsyncClient:
    """It connects at first use, and may be shared between tasks, threads and event loops.

    It reaches the fleet through its broker, with `broker_url=`, or through `toolfleet serve`, with `url=` and `token=`.
    """

    def __init__(
        self, fleet: str, *, trace_propagators: Sequence[TracePropagator] = DEFAULT_PROPAGATORS, **settings: Any
    ) -> None:
        self._set_up(*transport_for(fleet, hide_secrets(settings)), trace_propagators)

    @classmethod
    def on(
        cls,
        broker: Broker,
        settings: ClientSettings,
        trace_propagators: Sequence[TracePropagator] = DEFAULT_PROPAGATORS,
    ) -> Self:
        """A client that uses an existing `Broker`, such as an embedded fleet's."""
        client = cls.__new__(cls)
        client._set_up(BrokerTransport(broker), settings, trace_propagators)
        return client

    def _set_up(self, transport: Transport, settings: ClientSettings, propagators: Sequence[TracePropagator]) -> None:
        self._transport = transport
        self._settings = settings
        self._seen = SeenVersions()
        self._propagators = tuple(propagators)
        self._channel = ProcessChannel(transport, settings.patience_seconds)
        # The tools' schemas that `specs` last returned for each set of roles, to check calls before sending them.
        self._schemas: dict[frozenset[str], dict[str, Schema]] = {}

    @property
    def fleet(self) -> str:
        """The name of the fleet that this client talks to."""
        return self._transport.fleet

    @property
    def channel(self) -> Channel:
        """For a server, which passes on requests that it has not made itself."""
        return self._channel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self.close_now)

    def close_now(self) -> None:
        """`close`, for code outside an event loop."""
        self._channel.close()

    async def specs(self, actor: Actor, **narrowing: Unpack[Narrowing]) -> list[ToolSpec]:
        """The tools that this actor may use, in no provider's format."""
        if unknown := narrowing.keys() - Narrowing.__optional_keys__:
            raise TypeError(f"Unexpected keyword argument {min(unknown)!r}.")
        reply = await self._channel().request(self._new_request(wire.ListTools, actor=actor, **narrowing))
        specs = value_or_raise(reply, reply.tools)
        if len(self._schemas) > 1000:
            self._schemas.clear()
        self._schemas[actor.roles] = {
            spec.name: schema for spec in specs if (schema := _compiled(orjson.dumps(spec.parameters)))
        }
        return specs

    async def tools(
        self,
        actor: Actor,
        format: str = "openai-chat",
        strict: bool = False,
        *,
        defer: bool = False,
        loaded: Collection[str] = (),
        **narrowing: Unpack[Narrowing],
    ) -> list[Any]:
        """The declarations to give the model: only the tools that this actor may use.

        defer: have the provider load a tool only once the model has searched for it, unless it is in `loaded`.
        """
        declared, warning = many_tools.declare(format, await self.specs(actor, **narrowing), strict, defer, loaded)
        if warning:
            warnings.warn(warning, many_tools.TooManyTools, stacklevel=2)
        return declared

    async def run(
        self,
        response: Any,
        *,
        actor: Actor,
        conversation: str | int,
        turn: str | int,
        timeout: float | None = None,
        **options: Unpack[TurnOptions],
    ) -> Turn:
        """Run the calls in a model's response, or a list of `Call`, and wait for their results.

        `turn` is this model turn's permanent name: sending it again gives the same results and runs nothing.
        """
        sent, request = self._new_submit(response, actor, conversation, turn, options)
        if not request.calls:
            return to_turn(_empty_report(request), sent, ())
        pending_reply, ids = self._channel().request(request, _READY, timeout), [call.id for call in request.calls]
        del request  # free it during the wait: the channel keeps the JSON, and thousands of turns may wait at once
        reply = await pending_reply
        if literal := stored_as(sent, reply):
            return await self.run(
                literal, actor=actor, conversation=conversation, turn=turn, timeout=timeout, **options
            )
        return to_turn(value_or_raise(reply, reply.report), sent, ids)

    async def submit(
        self,
        response: Any,
        *,
        actor: Actor,
        conversation: str | int,
        turn: str | int,
        timeout: float | None = None,
        **options: Unpack[TurnOptions],
    ) -> AsyncHandle:
        """Like `run`, but returns as soon as the ledger has the turn."""
        sent, request = self._new_submit(response, actor, conversation, turn, options)
        report = _empty_report(request)
        if request.calls:
            request.confirm = True
            reply = await self._channel().request(request, timeout=timeout)
            if literal := stored_as(sent, reply):
                return await self.submit(
                    literal, actor=actor, conversation=conversation, turn=turn, timeout=timeout, **options
                )
            report = value_or_raise(reply, reply.report)
        return AsyncHandle(self._channel, actor, report, request.dry_run, sent, [c.id for c in request.calls])

    async def attach(self, *, actor: Actor, conversation: str | int, turn: str | int) -> AsyncHandle:
        """A turn that this actor sent earlier, from any process. Raises `NotFound` if there is none."""
        request = self._new_request(wire.Watch, actor=actor, conversation=_label(conversation), turn=_label(turn))
        reply = await self._channel().request(request)
        return AsyncHandle(self._channel, actor, value_or_raise(reply, reply.report))

    async def call(
        self, ref: str, *, actor: Actor, until: Until | None = None, timeout: float | None = None
    ) -> CallView:
        """One of this actor's calls, with its whole output: as it stands, or after waiting as `until` says."""
        request = self._new_request(wire.GetCall, actor=actor, ref=ref)
        reply = await self._channel().request(request, Goal(until or None), timeout, pause=0.2)
        self._seen.note(found := value_or_raise(reply, reply.calls))
        return found[0]

    async def approvals(self, approver: Actor, *, after: str | None = None, limit: int = 100) -> list[CallView]:
        """The calls that this person may approve, oldest first; `after` is the last ref seen.

        If that call has been deleted, the list starts again.
        """
        reply = await self._channel().request(
            self._new_request(wire.ListApprovals, actor=approver, after=after, limit=limit)
        )
        self._seen.note(found := value_or_raise(reply, reply.calls), approver)
        return found

    async def approve(
        self,
        ref: str,
        *,
        approver: Actor,
        reason: str = "",
        arguments: Mapping[str, Any] | None = None,
        version: int | None = None,
    ) -> CallView:
        """arguments: those to change, if the tool is `editable`. version: that of the call as shown, once edited."""
        version = self._seen.of(ref, approver) if version is None else version
        fields = {"actor": approver, "ref": ref, "reason": reason, "version": version}
        if arguments is None:
            return await self._one_call(self._new_request(wire.Decide, approve=True, **fields))
        return await self._one_call(self._new_request(wire.Edit, arguments_json=output_as_json(arguments), **fields))

    async def confirm(self, ref: str, *, actor: Actor, version: int | None = None) -> CallView:
        """Pass on the yes of the call's own actor. Take it from your own interface, and never from the model."""
        version = self._seen.of(ref, actor) if version is None else version
        return await self._one_call(self._new_request(wire.Confirm, actor=actor, ref=ref, yes=True, version=version))

    async def decline(self, ref: str, *, actor: Actor, reason: str = "") -> CallView:
        """Pass on the no of the call's own actor. The model is shown the reason."""
        return await self._one_call(self._new_request(wire.Confirm, actor=actor, ref=ref, yes=False, reason=reason))

    async def deny(self, ref: str, *, approver: Actor, reason: str = "") -> CallView:
        """The model is shown the reason."""
        return await self._one_call(
            self._new_request(wire.Decide, actor=approver, ref=ref, approve=False, reason=reason)
        )

    async def resolve(
        self, ref: str, *, approver: Actor, succeeded: bool, output: Any = None, note: str = ""
    ) -> CallView:
        """Say how an unknown call ended, once you have looked upstream. The model is shown `output`."""
        if output is not None and not succeeded:
            raise InvalidRequest("Only a call that succeeded has an output.")
        text = None if output is None else output_as_json(output)
        fields = {"ref": ref, "succeeded": succeeded, "output_json": text, "note": note}
        return await self._one_call(self._new_request(wire.Resolve, actor=approver, **fields))

    async def complete(self, token: str, output: Any = None) -> CallView:
        """End the deferred call whose `ctx.completion_token` this is, as a success. Doing it twice is safe."""
        return await self._one_call(self._new_request(wire.Complete, token=token, output_json=output_as_json(output)))

    async def fail(
        self, token: str, code: str, message: str, next_step: NextStep | str = NextStep.DO_NOT_RETRY
    ) -> CallView:
        """End the deferred call whose `ctx.completion_token` this is, and say that it changed nothing."""
        failure = (storable(str(code)), storable(str(message)), next_step)
        return await self._one_call(self._new_request(wire.Complete, token=token, failure=failure))

    async def progress(self, ref: str, *, actor: Actor) -> Progress:
        """How far a bulk call has come."""
        reply = await self._channel().request(self._new_request(wire.GetProgress, actor=actor, ref=ref))
        return value_or_raise(reply, reply.progress)

    async def items(
        self, ref: str, *, actor: Actor, status: State | str | None = None, start: int = 0, limit: int = 100
    ) -> list[Item]:
        """A page of a bulk call's items, from index `start`. An empty page is the end."""
        request = self._new_request(wire.ListItems, actor=actor, ref=ref, status=status, start=start, limit=limit)
        reply = await self._channel().request(request)
        return value_or_raise(reply, reply.items)

    async def retry_failed(self, ref: str, *, actor: Actor) -> AsyncHandle:
        """Run again, as a new turn, the items of a bulk call that certainly changed nothing.

        Calling this twice for one ref gives the same turn. To retry what fails again, pass that turn's ref.
        """
        reply = await self._channel().request(self._new_request(wire.RetryFailed, actor=actor, ref=ref))
        return AsyncHandle(self._channel, actor, value_or_raise(reply, reply.report))

    async def results(self, reply_queue: str) -> AsyncGenerator[CallView, None]:
        """The calls of the turns that named `reply_queue`, each at least once, as they settle.

        A call counts as received when the loop comes back for the next one.
        """
        async with contextlib.aclosing(self._transport.deliveries(self._channel, reply_queue)) as deliveries:
            async for delivery in deliveries:
                yield delivery.call
                receipt = self._new_request(wire.Received, reply_queue=reply_queue, deliveries=[delivery.id])
                self._channel().send(receipt)

    def _new_request(self, kind: type[R], **fields: Any) -> R:
        try:
            return kind(id=self._channel().new_id(), **fields)
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise InvalidRequest(f"{faults}.") from None

    def _new_submit(
        self, response: Any, actor: Actor, conversation: str | int, turn: str | int, options: TurnOptions
    ) -> tuple[Proposal, wire.Submit]:
        if unknown := options.keys() - TurnOptions.__optional_keys__:
            raise TypeError(f"Unexpected keyword argument {min(unknown)!r}.")
        sent = formats.read(response)
        options = options.copy()
        after = options.pop("after", None)
        request = self._new_request(
            wire.Submit,
            actor=actor,
            conversation=_label(conversation),
            turn=_label(turn),
            calls=[],
            format=sent.format,
            trace=current_trace(self._propagators),
            **options,
        )
        Merge.parse(request.merge)
        schemas = self._schemas.get(request.actor.roles, {})
        request.calls += propose(sent, request.conversation, request.turn, after, schemas, self._settings)
        return sent, request

    async def _one_call(self, request: wire.Request) -> CallView:
        reply = await self._channel().request(request)
        self._seen.note(found := value_or_raise(reply, reply.calls))
        return found[0]


_READY = Goal("ready")


@lru_cache(maxsize=2048)
def _compiled(schema: bytes) -> Schema | None:
    """None if a property has an alias: only a worker restores the real names, so only it can check the call."""
    document = orjson.loads(schema)
    return None if PropertyNames(document) else Schema(document)


def _label(value: str | int) -> str:
    """An integer as text. Any other value is left for the request's validation to accept or refuse."""
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value  # type: ignore[return-value]


def _empty_report(request: wire.Submit) -> wire.TurnReport:
    """The report for a response without calls, which is never sent to a worker."""
    return wire.TurnReport(
        conversation=request.conversation,
        turn=request.turn,
        revision=0,
        outcome=Outcome.COMPLETE,
        identity="",
        size=0,
        results=[],
    )
