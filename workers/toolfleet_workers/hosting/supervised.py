"""The tie between a supervisor and each of its worker processes: a socket, which closes when either ends."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence

LOOPBACK = "127.0.0.1"
_PROBE_SECONDS = 4


def report_to(descriptor: int, port: int) -> None:
    """Tells the supervisor where this worker's probes are, and has the worker drain if the supervisor is killed."""
    tie = socket.socket(fileno=descriptor)
    tie.set_inheritable(False)

    def watch() -> None:
        with tie, contextlib.suppress(OSError):
            tie.sendall(str(port).encode())
            tie.recv(1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="toolfleet-supervisor", daemon=True).start()


class Child:
    """A worker process, as its supervisor sees it. `command` gets the socket's descriptor as its last argument."""

    def __init__(self, command: Sequence[str]) -> None:
        self._tie, theirs = socket.socketpair()
        self._tie.setblocking(False)
        with theirs:
            # In a session of its own, it gets a terminal's Ctrl-C only once, from the supervisor.
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno())], pass_fds=[theirs.fileno()], start_new_session=True
            )
        self.started_at = time.monotonic()
        self._port = 0

    def get(self, path: str) -> tuple[bool, str] | None:
        """Returns whether an endpoint answers 200, and its text. It is None if the process is starting or has ended."""
        with contextlib.suppress(OSError, ValueError):
            self._port = self._port or int(self._tie.recv(16))
        if not self._port or self.process.poll() is not None:
            return None
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self._port, _PROBE_SECONDS)) as connection:
            try:
                connection.request("GET", path)
                response = connection.getresponse()
                return response.status == 200, response.read().decode()
            except (OSError, http.client.HTTPException):
                return False, "it does not answer"

    def close(self) -> None:
        self._tie.close()
