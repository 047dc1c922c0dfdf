"""What a handler or a hook knows about its call, besides the arguments."""

import asyncio
import math
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol

from typing_extensions import TypeVar

from toolfleet_contracts import Actor
from toolfleet_workers.tools.limit import Limit

Deps = TypeVar("Deps", default=Any)


class Host(Protocol):
    """What a context asks of the worker that runs its call."""

    def pace(self, limit: Limit | None) -> Future[None]: ...
    def report_progress(self, done: float, total: float | None, message: str | None) -> None: ...
    def report_request_id(self, ctx: "Context") -> None: ...
    def completion_token(self, ref: str) -> str: ...


@dataclass(slots=True)
class Context(Generic[Deps]):
    """`Context[Deps]` gives `deps` a type."""

    #: Who is calling. A batch handler gets a stand-in with the tenant and no roles; each item has its own actor.
    actor: Actor
    #: What the fleet's `lifespan` yielded.
    deps: Deps = None  # type: ignore[assignment]
    #: A key that is the same for every attempt at this call. Pass it to the upstream service.
    idempotency_key: str = ""
    #: The number of this attempt, starting at 1. It is 0 in hooks that run at admission.
    attempt: int = 0
    #: When the timeout expires, on the clock of `time.monotonic`.
    deadline: float = math.inf
    conversation: str | None = None
    dry_run: bool = False
    _request_id: str | None = field(default=None, init=False, repr=False)
    #: The call's id in the ledger. It is empty for a batch, whose items each have their own.
    ref: str = ""
    #: What the application passed with the turn, as `metadata`.
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    host: Host | None = field(default=None, repr=False)

    @property
    def request_id(self) -> str | None:
        """Set this to the upstream's id for the request as soon as you have it. It is kept even if the worker dies."""
        return self._request_id

    @request_id.setter
    def request_id(self, value: str | None) -> None:
        self._request_id = value
        if self.host and value is not None:
            self.host.report_request_id(self)

    @property
    def time_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    @property
    def completion_token(self) -> str:
        """The secret with which `client.complete` or `client.fail` ends this call. It is the same for every attempt."""
        if not (self.host and self.ref):
            raise RuntimeError("Only a call that a worker runs has a completion token. In a batch, each item has one.")
        return self.host.completion_token(self.ref)

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Say how far the call has come. This may be called in a tight loop: only the latest value is sent."""
        if self.host:
            self.host.report_progress(done, total, message)

    async def acquire(self, limit: Limit | None = None) -> None:
        """Wait until one more upstream request is within the tool's rates, or within `limit` alone."""
        if self.host:
            await asyncio.wrap_future(self.host.pace(limit))

    def acquire_blocking(self, limit: Limit | None = None) -> None:
        """Do the same as `acquire`, in a handler that is not async."""
        if self.host:
            self.host.pace(limit).result()
