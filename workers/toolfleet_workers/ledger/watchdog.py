"""Shuts down a database socket whose server has gone silent, since the driver would wait on it for ever."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator


class Watchdog:
    def __init__(self) -> None:
        self._deadlines: dict[object, tuple[int, float]] = {}
        self._lock = threading.Lock()
        self._running = False

    @contextlib.contextmanager
    def watching(self, descriptor: int, seconds: float) -> Iterator[None]:
        """Shut down the socket with this file descriptor if the block takes longer than `seconds`."""
        watch = object()
        with self._lock:
            self._deadlines[watch] = (descriptor, time.monotonic() + seconds)
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="toolfleet-watchdog", daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._deadlines.pop(watch, None)

    def _run(self) -> None:
        while True:
            time.sleep(0.5)
            with self._lock:
                for watch, (descriptor, deadline) in list(self._deadlines.items()):
                    if deadline < time.monotonic():
                        del self._deadlines[watch]
                        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as silent:
                            silent.shutdown(socket.SHUT_RDWR)
                if not self._deadlines:
                    self._running = False
                    return
