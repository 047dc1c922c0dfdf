"""A snapshot of how a worker stands, for probes, gauges and Flower."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class WorkerState(StrEnum):
    #: The worker has claimed nothing yet. The fleet's lifespan may be running.
    STARTING = "starting"
    RUNNING = "running"
    #: The worker claims nothing more, and finishes what it has.
    DRAINING = "draining"
    STOPPED = "stopped"


class RunningAttempt(NamedTuple):
    tool: str
    refs: Sequence[str]
    #: The seconds since it was claimed.
    age: float
    timeout: float
    #: Whether its handler has exited, so that only recording its result is left.
    ended: bool
    #: Whether its handler runs on past its timeout, and so has given up its slot.
    overdue: bool = False


class WorkerStatus(NamedTuple):
    state: WorkerState
    #: How many attempts the worker can run at once, and how many of those slots a single lane cannot take.
    slots: int
    reserved_slots: int = 0
    attempts: Sequence[RunningAttempt] = ()
    #: Whether the last use of the ledger worked, and the worker's lease holds.
    has_ledger: bool = False
    #: The seconds for which the scheduler and the lease's thread have got nowhere, though the ledger is there.
    scheduler_stalled_for: float = 0.0
    lease_stalled_for: float = 0.0
    #: The seconds for which one task has kept each event loop from running any other.
    tool_loop_blocked_for: float = 0.0
    worker_loop_blocked_for: float = 0.0
    #: The seconds for which the oldest message that the worker has begun on has gone unacknowledged.
    message_held_for: float = 0.0
    #: Whether so many threads or tasks are stuck past their timeouts that some code may not start any more.
    too_much_is_stuck: bool = False
    #: Whether it waits for the workers without encryption keys to stop.
    awaits_peers: bool = False
