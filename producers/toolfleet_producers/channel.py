"""What a client needs of the way to its fleet. There are two ways: the broker, and `toolfleet serve`."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Protocol

from toolfleet_contracts.messages import Delivery, Reply, Request
from toolfleet_producers.goals import ANY_REPLY, Goal
from toolfleet_producers.pending_requests import FIRST_PAUSE


class Channel(Protocol):
    """One process's requests and replies. It is safe to use from any thread and any event loop."""

    def new_id(self) -> str: ...

    def request(
        self,
        request: Request,
        is_final: Goal = ANY_REPLY,
        timeout: float | None = None,
        accepted: bool = False,
        pause: float = FIRST_PAUSE,
    ) -> Awaitable[Reply]:
        """Sends a request, as often as it takes, and waits for its first reply that is a failure or passes `is_final`.

        accepted: the ledger is known to have the turn, so keep waiting through an outage.
        pause: the seconds before the request is first sent again.
        """

    def send(self, request: Request) -> None:
        """Sends a request that nobody waits for, and that may be lost."""

    def close(self) -> None: ...


class Transport(Protocol):
    """It holds no thread and no socket, so it survives a fork."""

    fleet: str

    def require_reachable(self) -> None:
        """Raises `ConfigurationError` if this process cannot use it."""

    def open(self, patience: float) -> Channel: ...

    def deliveries(self, channel: Callable[[], Channel], reply_queue: str) -> AsyncGenerator[Delivery, None]:
        """Reads a durable reply queue, without end."""
