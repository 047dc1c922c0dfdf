"""`toolfleet dev`: it keeps the port open and watches the code. A child process imports the app and serves it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path

from toolfleet_contracts import ConfigurationError
from toolfleet_workers.cli.acting import Roles, actor_of
from toolfleet_workers.cli.common import App, err, plain
from toolfleet_workers.cli.serve import LOOPBACK, Port, listen, require_extra
from toolfleet_workers.cli.trying import DEVELOPER, ActorId, Tenant
from toolfleet_workers.hosting.signals import shutdown_signals

FOLDER = Path(".toolfleet", "dev")
_NOT_RUNNING = "The app is not running; the terminal of `toolfleet dev` says why. Save a file to try again."


def dev(
    app: App, port: Port = 8000, tenant: Tenant = DEVELOPER, actor: ActorId = DEVELOPER, role: Roles = None
) -> None:
    """Run a worker, the console, the HTTP API and MCP with no servers, and reload when the code changes.

    The actor is the one that MCP hosts act as. The ledger is in .toolfleet/dev, whatever the settings say.
    """
    require_extra("watchfiles")
    import watchfiles

    user, stopping = actor_of(tenant, actor, role), threading.Event()
    with listen(LOOPBACK, port) as listener, tempfile.TemporaryDirectory(prefix="toolfleet-") as scratch:
        child = _Child(listener, [app, user.model_dump_json(), str(_make_folder()), str(Path(scratch, "announced"))])

        def on_signal(*_: object) -> None:
            child.kill() if stopping.is_set() else stopping.set()

        for number in (signal.SIGINT, *shutdown_signals()):
            signal.signal(number, on_signal)
        ticks = watchfiles.watch(
            *_folders_of(app),
            watch_filter=watchfiles.PythonFilter(),
            stop_event=stopping,
            rust_timeout=100,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        try:
            for changes in ticks:
                if changes:
                    err.print(plain(f"{Path(min(path for _, path in changes)).name} has changed. Reloading."))
                    child.stop()
                if not stopping.is_set():
                    child.keep_up()
        finally:
            child.stop()


class _Child:
    def __init__(self, listener: socket.socket, arguments: list[str]) -> None:
        self._listener = listener
        # Without -B, a second edit within a second could be hidden by the first one's bytecode.
        self._command = [sys.executable, "-BPum", f"{__package__}.dev_child", str(os.getpid())]
        self._command += [str(listener.fileno()), *arguments]
        self._process: subprocess.Popen[bytes] | None = None
        self._exit_told = False

    def keep_up(self) -> None:
        """Starts it after a `stop`. One that has exited by itself stays down, and requests are told so."""
        if self._process is None:
            self._process, self._exit_told = subprocess.Popen(self._command, pass_fds=[self._listener.fileno()]), False
        elif self._process.poll() is not None:
            if not self._exit_told:
                err.print("The app has stopped. Waiting for a change; Ctrl-C quits.", style="red")
                self._exit_told = True
            _refuse_waiting(self._listener)

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.wait()
            self._process = None

    def kill(self) -> None:
        if self._process:
            self._process.kill()


def _refuse_waiting(listener: socket.socket) -> None:
    body = json.dumps({"title": "Service Unavailable", "status": 503, "code": "UNAVAILABLE", "detail": _NOT_RUNNING})
    head = f"Content-Type: application/problem+json\r\nContent-Length: {len(body)}\r\nConnection: close"
    listener.setblocking(False)
    with contextlib.suppress(OSError):
        for _ in range(8):
            with listener.accept()[0] as connection:
                connection.settimeout(0.2)
                connection.sendall(f"HTTP/1.1 503 Service Unavailable\r\n{head}\r\n\r\n{body}".encode())
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(65536):  # closing with a request unread would reset the connection
                    pass


def _make_folder() -> Path:
    try:
        FOLDER.mkdir(mode=0o700, parents=True, exist_ok=True)
        (FOLDER / ".gitignore").write_text("*\n")
    except OSError as error:
        raise ConfigurationError(f"Cannot write to {FOLDER.resolve()}: {error.strerror}.") from None
    return FOLDER.resolve()


def _folders_of(app: str) -> set[Path]:
    """Returns the working folder, and the app's own if that is elsewhere. It imports nothing."""
    module, here = app.partition(":")[0], Path.cwd()
    file = module if module.endswith(".py") else None
    if not file and (package := module.partition(".")[0]).isidentifier() and (spec := find_spec(package)):
        file = spec.origin if spec.has_location else None
    folder = Path(file).resolve().parent if file else here
    return {here} if folder.is_relative_to(here) or not folder.is_dir() else {here, folder}
