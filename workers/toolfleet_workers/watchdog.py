"""Shuts down a database socket whose server has gone silent, since the driver would wait on it for ever."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator


class Watchdog:
    def __init__(self) -> None:
        self._deadlines: dict[object, tuple[int, float, Callable[[], None] | None]] = {}
        self._lock = threading.Lock()
        self._running = False

    @contextlib.contextmanager
    def watching(self, descriptor: int, seconds: float, cancel: Callable[[], None] | None = None) -> Iterator[None]:
        """Shut down the socket with this file descriptor if the block takes longer than `seconds`.

        cancel: is tried first. A server that waits for a lock does not notice that its socket is closed.
        """
        watch = object()
        with self._lock:
            self._deadlines[watch] = (descriptor, time.monotonic() + seconds, cancel)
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
                for watch, (descriptor, deadline, cancel) in list(self._deadlines.items()):
                    if deadline < time.monotonic() and cancel:
                        self._deadlines[watch] = (descriptor, deadline, None)
                        threading.Thread(target=cancel, name="toolfleet-cancel", daemon=True).start()
                    elif deadline < time.monotonic():
                        del self._deadlines[watch]
                        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as silent:
                            silent.shutdown(socket.SHUT_RDWR)
                if not self._deadlines:
                    self._running = False
                    return
