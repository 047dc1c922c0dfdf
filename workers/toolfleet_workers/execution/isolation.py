"""Pooled child processes for tools with `isolation="process"`. `execution.child` is their other end."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from toolfleet_producers.otel import current_span
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.defaults import Frozen
from toolfleet_workers.tools.masking import Secrets
from toolfleet_workers.tools.output_json import write
from toolfleet_workers.tools.outputs import Output, Whole
from toolfleet_workers.tools.signals import Deferred, Retry, ToolError
from toolfleet_workers.tools.tool import Tool

START_SECONDS = 60
_IDLE_SECONDS = 60


class RemoteError(Exception):
    """An exception in a child. `lineage` names its class and that class's ancestors."""

    def __init__(self, lineage: list[str], traceback: str) -> None:
        super().__init__(traceback)
        self.lineage = lineage


class ChildDied(Exception):
    """The child ended while it ran a call."""


class ChildUnavailable(Exception):
    """No child could be started, so the handler was not entered."""


class Child:
    """The worker's handle on one child process, which runs one call at a time."""

    def __init__(self, process: asyncio.subprocess.Process, tool: Tool[..., Any]) -> None:
        self._process = process
        self._tool = tool
        self.reusable = True
        self.retirement: asyncio.TimerHandle | None = None

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    async def call(self, ctx: Context, arguments: Frozen, secrets: Secrets) -> Output:
        self.reusable = False
        context = {
            "actor": ctx.actor.model_dump(mode="json"),
            "idempotency_key": ctx.idempotency_key,
            "attempt": ctx.attempt,
            "conversation": ctx.conversation,
            "dry_run": ctx.dry_run,
            "ref": ctx.ref,
            "metadata": json.loads(write(ctx.metadata)),
        }
        try:
            job = {"arguments": arguments, "context": context, "seconds": ctx.time_left, "token": ctx.completion_token}
            job["span"] = current_span()
            answer = await self.exchange(job | {"secrets": [sorted(secrets.names), sorted(secrets.values)]})
            while "acquire" in answer or "progress" in answer or "sent" in answer:
                if "acquire" in answer:
                    await ctx.acquire(self._limit(answer["acquire"]))
                elif "sent" in answer:
                    ctx.request_id = answer["sent"]
                else:
                    ctx.progress(*answer["progress"])
                answer = await self.exchange({})
        except BaseException:
            await self.kill()  # the handler has not stopped until its process has
            raise
        self.reusable, ctx.request_id = "raised" not in answer, answer["request_id"]
        if "refused" in answer:
            raise ToolError(*answer["refused"])
        if "deferred" in answer:
            raise Deferred(**answer["deferred"])
        if "retry" in answer:
            raise Retry(answer["retry"][0], self._limit(answer["retry"][1]))
        if "raised" in answer:
            raise RemoteError(*answer["raised"])
        shown, whole, *rest = answer["output"]
        return Output(shown, whole and Whole(*whole), *rest)

    async def exchange(self, message: dict[str, Any]) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(message).encode() + b"\n")
        line = await self._process.stdout.readline()
        if not line.endswith(b"\n"):
            raise ChildDied(f"exit status {await self._process.wait()}")
        return dict(json.loads(line))

    async def kill(self) -> None:
        """Kill the child and every process that it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        if self._process.stdin:
            self._process.stdin.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), 5)

    def _limit(self, name: str | None) -> Any:
        return next((limit for limit in self._tool.options.limits if limit.name == name), None)


class Children:
    """A pool of child processes for each isolated tool. A child that stays idle is killed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._idle: dict[str, list[Child]] = defaultdict(list)
        self._retiring: set[asyncio.Task[None]] = set()
        # Starting an interpreter is all CPU, so a burst of calls starts them a few at a time.
        self._starting = asyncio.Semaphore(os.cpu_count() or 1)

    @contextlib.asynccontextmanager
    async def lend(self, tool: Tool[..., Any]) -> AsyncIterator[Child]:
        """Lend an idle or new child for one call.

        Afterwards it returns to the pool, or is killed if it is not reusable.
        """
        child = self._take(tool)
        if child is None:
            async with self._starting:
                child = self._take(tool) or await self._start(tool)
        try:
            yield child
        finally:
            if child.reusable and child.alive:
                self._idle[tool.name].append(child)
                child.retirement = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._retire, tool, child)
            else:
                await child.kill()

    async def close(self) -> None:
        idle, self._idle = self._idle, defaultdict(list)
        await asyncio.gather(*(child.kill() for children in idle.values() for child in children))

    def _take(self, tool: Tool[..., Any]) -> Child | None:
        while self._idle[tool.name]:
            child = self._idle[tool.name].pop()
            if child.retirement:
                child.retirement.cancel()
            if child.alive:
                return child
        return None

    def _retire(self, tool: Tool[..., Any], child: Child) -> None:
        if child in self._idle[tool.name]:
            self._idle[tool.name].remove(child)
            self._retiring.add(task := asyncio.create_task(child.kill()))
            task.add_done_callback(self._retiring.discard)

    async def _start(self, tool: Tool[..., Any]) -> Child:
        settings = self._settings
        setup = {
            "module": tool.handler.__module__,
            "name": tool.handler.__qualname__,
            "signature": type(tool.signature).__name__,
            "memory_mb": tool.options.memory_mb,
            "encoding": [
                settings.max_shown_bytes,
                settings.max_output_bytes,
                "undo" in tool.hooks,
            ],
        }
        names = {*tool.options.env, "DJANGO_SETTINGS_MODULE"}
        child = None
        try:
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                "-c",
                "import sys; sys.path[:] = sys.argv[1:]; from toolfleet_workers.execution.child import main; main()",
                *sys.path,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env={name: os.environ[name] for name in names if name in os.environ},
                start_new_session=True,
                limit=16 * (settings.max_output_bytes + settings.max_shown_bytes) + 2**20,
            )
            child = Child(process, tool)
            answer = await asyncio.wait_for(child.exchange(setup), START_SECONDS)
            if "raised" in answer:
                raise RemoteError(*answer["raised"])
        except BaseException as error:
            if child:
                await child.kill()
            if isinstance(error, Exception):
                raise ChildUnavailable(f"The process for {tool.name} did not start.") from error
            raise
        return child
