"""How long a stopping worker waits for its calls, and how long its supervisor must therefore wait for it."""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from toolfleet_workers.execution.batches import HOOKS_AT_ONCE
from toolfleet_workers.execution.isolation import START_SECONDS
from toolfleet_workers.execution.pacing import GRANT_TRIES
from toolfleet_workers.execution.wrapping import WRAPPING_HOOKS
from toolfleet_workers.scheduling.claims import Claim
from toolfleet_workers.scheduling.limits.rate_stores import LONGEST_PACING
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.tool import Tool

#: After the last attempt has ended or timed out: for its result to be recorded, and for listeners to hear of it.
RECORDING_SECONDS = 15
#: A handler that is past its timeout, or a ledger that is away, gets this long from the signal.
SHORTEST_WAIT = 45
#: After the wait: to end the lifespan, and to close connections to servers that do not answer.
CLOSING_SECONDS = 30


def longest_attempt(tool: Tool[..., Any], settings: Settings, calls: int | None = None) -> float:
    """Returns the seconds from a claim to its result, if the handler, each hook and each wait takes all that it may.

    calls: how many the attempt has. By default as many as its tool allows.
    """
    options = tool.options
    calls = calls or (options.batch.size if options.batch else 1)
    hooks = {"check", "read_back"}
    if options.may_need_approval:  # an approved call is authorized again
        hooks.add("authorize")
    if tool.bulk:
        hooks.add("preview")
    # After a deploy, an approval's predicate is asked again.
    hook_rounds = (
        sum(len(each) for name, each in tool.hooks.items() if name in hooks)
        + len(tool.rules)
        + sum(bool(each.cost) for each in options.budgets)
    ) * math.ceil(calls / HOOKS_AT_ONCE)
    # A dry run has its preview in the handler's place.
    seconds = max(options.timeout, settings.hook_timeout_seconds if "preview" in tool.hooks else 0)
    seconds += hook_rounds * settings.hook_timeout_seconds
    if tool.middleware or tool.needs:
        seconds += WRAPPING_HOOKS * settings.hook_timeout_seconds
    if tool.prepare:
        seconds += options.timeout
    if options.isolation:
        seconds += START_SECONDS
    if intervals := [limit.interval for limit in options.limits if limit.interval]:
        seconds += GRANT_TRIES * (1 + min(max(intervals), LONGEST_PACING))
    return seconds


class Drain:
    """Says how long a worker that has been told to stop goes on waiting for its calls."""

    def __init__(self, settings: Settings, queues: Collection[str], began_at: float) -> None:
        self._settings = settings
        self._began_at = self._busy_at = began_at
        allowed = [seconds for queue in queues if (seconds := settings.kill_after(queue)) is not None]
        self._longest = min(allowed, default=math.inf) - CLOSING_SECONDS

    def is_over(self, claims: Iterable[Claim], now: float) -> bool:
        settings, spent = self._settings, now - self._began_at
        if settings.grace_seconds is not None:
            return spent >= settings.grace_seconds
        if any(now < claim.made_at + longest_attempt(claim.tool, settings, len(claim.calls)) for claim in claims):
            self._busy_at = now
        # A worker that leaves before it is killed hands its calls over at once, and ends its lifespan cleanly.
        if spent >= self._longest > 0:
            return True
        return spent >= SHORTEST_WAIT and now >= self._busy_at + RECORDING_SECONDS


class Need(NamedTuple):
    """How long a stopping worker of one queue may need, from the signal to its exit."""

    queue: str
    #: The tool whose attempts may take longest.
    tool: str
    seconds: int
    #: How long its supervisor waits, if that is known.
    allowed: float | None
    #: `grace_seconds` is set, and would end that tool's attempt early.
    cut_by_grace: bool

    @property
    def is_unmet(self) -> bool:
        return self.allowed is not None and self.allowed < self.seconds

    @property
    def fault(self) -> str:
        return (
            f"A worker of the queue {self.queue} is killed {self.allowed:g} s after it is told to stop, but may need "
            f"{self.seconds} s for {self.tool}, so a deploy could leave its calls unknown."
        )

    @property
    def mend(self) -> str:
        return (
            f"In the chart, set queues.{self.queue}.graceSeconds to {self.seconds - CLOSING_SECONDS} or more. "
            f"Elsewhere, let the supervisor wait {self.seconds} s, and say so in TOOLFLEET_KILL_AFTER_SECONDS."
        )


def needs(tools: Iterable[Tool[..., Any]], settings: Settings) -> list[Need]:
    """Returns one `Need` for each queue that these tools name."""
    slowest = {tool.options.queue: tool for tool in sorted(tools, key=lambda tool: longest_attempt(tool, settings))}
    found = []
    for queue, tool in sorted(slowest.items()):
        attempt, grace = longest_attempt(tool, settings), settings.grace_seconds
        wait = min(attempt + RECORDING_SECONDS, math.inf if grace is None else grace)
        cut = grace is not None and grace < attempt
        found.append(Need(queue, tool.name, math.ceil(wait) + CLOSING_SECONDS, settings.kill_after(queue), cut))
    return found
