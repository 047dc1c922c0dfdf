"""Progress bars for calls that take a while, drawn from their turn's events."""

import asyncio
import contextlib
from collections.abc import Iterable

from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from toolfleet_contracts import Event, FleetError
from toolfleet_producers import AsyncHandle
from toolfleet_workers.cli.common import err, plain

#: A turn's events are asked for only once it has run for so many seconds.
SLOW = 0.5
_MOST_FOLLOWED = 8


class Bars:
    def __init__(self, shown: bool) -> None:
        columns = (
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
        )
        self.progress = Progress(*columns, console=err, transient=True, disable=not shown)
        self._bars: dict[str, TaskID] = {}
        self._room = asyncio.Semaphore(_MOST_FOLLOWED)

    def show(self, event: Event) -> None:
        """Gives a call a bar at its first progress, and takes it away at its result."""
        if made := event.progress:
            if event.ref not in self._bars:
                self._bars[event.ref] = self.progress.add_task("", total=None)
            text = plain(f"{event.tool}: {made.message or made.done}", limit=60).plain
            self.progress.update(self._bars[event.ref], completed=made.done, total=made.total, description=text)
        elif event.result:
            self._remove(event.ref)

    def draw(self, events: Iterable[Event]) -> None:
        """Shows these events' progress. If they have none, it leaves the terminal alone."""
        with contextlib.ExitStack() as stack:
            for event in events:
                if event.progress and not self._bars:
                    stack.enter_context(self.progress)
                self.show(event)

    async def follow(self, handle: AsyncHandle) -> None:
        """Shows a turn's progress, until this is cancelled."""
        await asyncio.sleep(SLOW)
        try:
            with contextlib.suppress(FleetError):
                async with self._room:
                    async for event in handle.events(until="ready"):
                        self.show(event)
        finally:
            for ref in handle.refs:
                self._remove(ref)

    def _remove(self, ref: str) -> None:
        if ref in self._bars:
            self.progress.remove_task(self._bars.pop(ref))
