"""A client's channel in each process that uses it. Threads and sockets do not survive a fork."""

import os
import threading

from toolfleet_contracts import ConfigurationError, FleetError
from toolfleet_producers.broker import Broker
from toolfleet_producers.rpc_channel import RpcChannel


class ProcessChannel:
    """Calling it returns this process's channel, which is opened at first use."""

    def __init__(self, broker: Broker, patience: float) -> None:
        self._broker = broker
        self._patience = patience
        self._made_in = os.getpid()
        self._channels: dict[int, RpcChannel] = {}
        #: Each process has a lock of its own, since another thread may have held the parent's at the fork.
        self._locks: dict[int, threading.Lock] = {}
        self._closed = False

    def __call__(self) -> RpcChannel:
        pid = os.getpid()
        if channel := self._channels.get(pid):
            return channel
        self.require_reachable()
        with self._locks.setdefault(pid, threading.Lock()):
            if self._closed:
                raise FleetError("The client is closed.")
            if pid not in self._channels:
                self._channels[pid] = RpcChannel(self._broker, self._patience)
            return self._channels[pid]

    def require_reachable(self) -> None:
        if self._broker.scheme == "memory" and os.getpid() != self._made_in:
            raise ConfigurationError(
                "This embedded fleet was started before the process forked, and its worker stayed in the parent. "
                "Enter fleet.embedded() after the fork, such as in gunicorn's post_fork, or use a Client and workers."
            )

    def close(self) -> None:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            self._closed = True
            channel = self._channels.pop(pid, None)
        if channel:
            channel.close()
