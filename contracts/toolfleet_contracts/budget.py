"""How much processor time may go into checking one turn's arguments.

Some schemas cannot be checked in time that is proportional to the value, so every check that may be long stops when
the budget is spent. Only the checking thread's own processor time counts, so a busy machine refuses nothing more.
"""

from time import perf_counter, thread_time

from toolfleet_contracts.input_limits import MIB

#: What a call has even when earlier calls have spent the turn's time: this much, and this much for each MiB.
_OWN_SECONDS = 0.0002
_OWN_SECONDS_PER_MIB = 0.05
#: A call that is accepted costs its turn only what it took beyond this, so ordinary calls never use the time up.
_ORDINARY_SECONDS_PER_MIB = 1.0


class OutOfTime(Exception):
    """The budget is spent. This is not a `ValueError`, so no validator takes it for a mismatch and carries on."""

    def __init__(self) -> None:
        super().__init__()
        #: The field that was being checked.
        self.path: list[str | int] = []


class Budget:
    """A call's clock starts at its first question, so a call whose checks are all short never reads a clock."""

    def __init__(self, call_seconds: float = 0.6, turn_seconds: float = 0.7) -> None:
        self._call_seconds = call_seconds
        self._turn_left = turn_seconds
        self._size = 0
        self._started: float | None = None
        self._look_again_at = 0.0

    @classmethod
    def for_admitted(cls) -> "Budget":
        """For arguments that have passed once, and should pass again on a slower machine."""
        return cls(5, 5)

    def next_call(self, size: int) -> None:
        """Start on a call whose arguments have `size` characters."""
        self._size = size
        if self._started is not None:
            self._turn_left -= thread_time() - self._started
            self._started, self._look_again_at = None, 0.0

    def accepted(self) -> None:
        """The current call has passed its checks."""
        if self._started is not None:
            ordinary = _OWN_SECONDS + _ORDINARY_SECONDS_PER_MIB * self._size / MIB
            self._started = min(self._started + ordinary, thread_time())

    def afford(self, seconds: float) -> None:
        """Raises `OutOfTime` unless there is time for a step that cannot be stopped and may take this long."""
        if seconds > _OWN_SECONDS / 2 and seconds > self.seconds_left():
            raise OutOfTime

    def seconds_left(self) -> float:
        """Raises `OutOfTime` if there are none."""
        now = thread_time()
        if self._started is None:
            self._started = now
        own = _OWN_SECONDS + _OWN_SECONDS_PER_MIB * self._size / MIB
        if (left := max(own, min(self._call_seconds, self._turn_left)) - (now - self._started)) <= 0:
            raise OutOfTime
        return left

    def check(self) -> None:
        """Raises `OutOfTime` if the budget is spent. It is cheap enough to call for every value."""
        # The wall clock is ten times faster to read, and never runs slower than the thread's.
        if perf_counter() >= self._look_again_at:
            self._look_again_at = perf_counter() + self.seconds_left()
