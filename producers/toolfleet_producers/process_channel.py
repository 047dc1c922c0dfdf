"""A client's channel in each process that uses it. Threads and sockets do not survive a fork."""

import os
import threading

from toolfleet_contracts import FleetError
from toolfleet_producers.channel import Channel, Transport


class ProcessChannel:
    """Calling it returns this process's channel, which is opened at first use."""

    def __init__(self, transport: Transport, patience: float) -> None:
        self._transport = transport
        self._patience = patience
        self._channels: dict[int, Channel] = {}
        #: Each process has a lock of its own, since another thread may have held the parent's at the fork.
        self._locks: dict[int, threading.Lock] = {}
        self._closed = False

    def __call__(self) -> Channel:
        pid = os.getpid()
        if channel := self._channels.get(pid):
            return channel
        self._transport.require_reachable()
        with self._locks.setdefault(pid, threading.Lock()):
            if self._closed:
                raise FleetError("The client is closed.")
            if pid not in self._channels:
                self._channels[pid] = self._transport.open(self._patience)
            return self._channels[pid]

    def close(self) -> None:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            self._closed = True
            channel = self._channels.pop(pid, None)
        if channel:
            channel.close()
