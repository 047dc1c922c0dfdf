"""Reaching a fleet through its broker."""

import contextlib
import os
from collections.abc import AsyncGenerator, Callable

from toolfleet_contracts import ConfigurationError
from toolfleet_contracts.messages import Delivery
from toolfleet_producers.broker import Broker
from toolfleet_producers.channel import Channel
from toolfleet_producers.deliveries import DeliveryReader
from toolfleet_producers.rpc_channel import RpcChannel


class BrokerTransport:
    def __init__(self, broker: Broker) -> None:
        self.fleet = broker.prefix.split(".")[1]
        self._broker = broker
        self._made_in = os.getpid()

    def require_reachable(self) -> None:
        if self._broker.scheme == "memory" and os.getpid() != self._made_in:
            raise ConfigurationError(
                "This embedded fleet was started before the process forked, and its worker stayed in the parent. "
                "Enter fleet.embedded() after the fork, such as in gunicorn's post_fork, or use a Client and workers."
            )

    def open(self, patience: float) -> Channel:
        return RpcChannel(self._broker, patience)

    async def deliveries(self, channel: Callable[[], Channel], reply_queue: str) -> AsyncGenerator[Delivery, None]:
        self.require_reachable()
        with contextlib.closing(DeliveryReader(self._broker, reply_queue)) as reader:
            while True:
                yield await reader.get()
