"""The child process that runs an isolated tool. It reads a line of JSON for each call, and writes one back."""

import asyncio
import contextlib
import contextvars
import importlib
import json
import os
import queue
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from functools import reduce
from types import ModuleType
from typing import Any

from toolfleet_contracts import Actor
from toolfleet_producers import otel
from toolfleet_producers.traceparent import TraceParent
from toolfleet_workers.execution.connection_errors import is_connection_error
from toolfleet_workers.hooks import django
from toolfleet_workers.hooks.threads import ApplicationPool, own_thread
from toolfleet_workers.tools import defaults
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.lazy import awaited, unrolled
from toolfleet_workers.tools.limit import Limit
from toolfleet_workers.tools.masking import Secrets
from toolfleet_workers.tools.output_json import write
from toolfleet_workers.tools.outputs import encode
from toolfleet_workers.tools.signals import Deferred, Retry, ToolError, lineage
from toolfleet_workers.tools.signatures import FunctionSignature, PlainSignature
from toolfleet_workers.tools.tool import Tool

#: The seconds between two reports of progress to the worker.
EVERY = 0.1
#: The longest that a call waits for its spans to be exported.
_FLUSH_SECONDS = 0.25


class _Pipe:
    def __init__(self) -> None:
        self._reader, self._writer = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        # Redirect stdin and stdout, so that what the tool reads or prints cannot corrupt the exchange with the worker.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lock = threading.Lock()
        threading.Thread(target=self._read, daemon=True).start()

    def receive(self) -> Any:
        return json.loads(self._lines.get())

    def exchange(self, message: dict[str, Any]) -> Any:
        with self._lock:
            self._writer.write(json.dumps(message).encode() + b"\n")
            self._writer.flush()
            return self.receive()

    def _read(self) -> None:
        for line in self._reader:
            self._lines.put(line)
        os.killpg(0, signal.SIGKILL)  # the worker has exited, so its claims no longer cover this handler


class _Host:
    """Passes what one call's context asks for on to the worker."""

    def __init__(self, pipe: _Pipe, token: str) -> None:
        self._pipe = pipe
        self._token = token
        self._unsent: list[Any] | None = None
        self._next_at = 0.0
        self._ended = False
        self._lock = threading.RLock()

    def pace(self, limit: Limit | None) -> Future[None]:
        self._pipe.exchange({"acquire": limit and limit.name})
        granted: Future[None] = Future()
        granted.set_result(None)
        return granted

    def report_progress(self, done: float, total: float | None, message: str | None) -> None:
        planned, self._unsent = self._unsent, [done, total, message]
        if not planned:
            threading.Timer(self._next_at - time.monotonic(), self._send_progress).start()

    def report_request_id(self, ctx: Context) -> None:
        with self._lock:  # sent at once, since the next line of the handler may end this process
            if not self._ended:
                self._pipe.exchange({"sent": str(ctx.request_id)})

    def completion_token(self, ref: str) -> str:
        return self._token

    def end(self) -> None:
        with self._lock:
            self._send_progress()
            self._ended = True

    def _send_progress(self) -> None:
        with self._lock:
            progress, self._unsent, self._next_at = self._unsent, None, time.monotonic() + EVERY
            if progress and not self._ended:
                self._pipe.exchange({"progress": json.loads(write(progress))})


def main() -> None:
    pipe = _Pipe()
    setup = pipe.receive()
    try:
        cap = setup["memory_mb"] * 1024 * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        found: Any = reduce(getattr, setup["name"].split("."), _import(setup["module"]))
        handler = found.handler if isinstance(found, Tool) else found
        typed = setup["signature"] == FunctionSignature.__name__
        signature = FunctionSignature(handler) if typed else PlainSignature({})
    except BaseException as error:
        pipe.exchange(_raised(error))
        sys.exit(1)
    answer: dict[str, Any] = {}
    with asyncio.Runner() as runner:
        runner.get_loop().set_default_executor(ApplicationPool())
        while True:
            job = pipe.exchange(answer)
            host = _Host(pipe, job["token"])
            ctx = Context(**job["context"] | {"actor": Actor(**job["context"]["actor"])}, host=host)
            ctx.deadline = time.monotonic() + job["seconds"]
            try:
                arguments = defaults.load(signature, defaults.Frozen(*job["arguments"]))
                with _under(job["span"], ctx):
                    started = unrolled(signature.bind(handler, ctx, arguments)())
                    returned = runner.run(_finish(started), context=contextvars.copy_context())
                answer = {"output": encode(returned, Secrets(*map(frozenset, job["secrets"])), *setup["encoding"])}
            except ToolError as error:
                answer = {"refused": [error.code, error.message, error.next_step]}
            except Deferred as error:
                answer = {"deferred": json.loads(write(vars(error)))}
            except Retry as error:
                answer = {"retry": [error.after, error.limit and error.limit.name]}
            except BaseException as error:
                answer = _raised(error)
            host.end()
            django.close_connections()
            answer["request_id"] = None if ctx.request_id is None else str(ctx.request_id)


def _import(name: str) -> ModuleType:
    """Import the tool's module, after trying to set Django up.

    Django's settings may need environment variables that this process lacks. That matters only to a tool that uses
    Django, so the failure is reported only if the import fails too.
    """
    failure = None
    try:
        django.set_up()
    except Exception as error:
        failure = error
    try:
        module = importlib.import_module(name)
    except Exception as error:
        if failure:
            raise error from failure
        raise
    with contextlib.suppress(Exception):
        django.set_up()  # the module may have set DJANGO_SETTINGS_MODULE
    return module


@contextlib.contextmanager
def _under(span: list[Any] | None, ctx: Context) -> Iterator[None]:
    """Makes the handler's spans children of its attempt's. They are exported at once, since a child ends by SIGKILL."""
    if not (span and otel.tracer_provider()):
        yield
        return
    try:
        with otel.attached(otel.context_under(TraceParent(*span))):
            yield
    finally:
        otel.flush(min(_FLUSH_SECONDS, ctx.time_left / 2))


async def _finish(returned: Any) -> Any:
    with own_thread():
        return await awaited(returned)


def _raised(error: BaseException) -> dict[str, Any]:
    ancestors = lineage(type(error))
    if is_connection_error(error, ancestors):  # the worker gets only class names, which cannot classify database errors
        ancestors.append("toolfleet.ConnectionError")
    return {"raised": [ancestors, "".join(traceback.format_exception(error))[-8000:]]}
