"""`toolfleet run`: a file of turns in, their results out."""

import asyncio
import base64
import contextlib
import json
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from toolfleet_contracts import ConfigurationError, FleetError, FleetUnavailable, State, Turn
from toolfleet_producers import AsyncClient
from toolfleet_workers.cli.acting import Roles, actor_of, client_of
from toolfleet_workers.cli.bars import Bars
from toolfleet_workers.cli.common import App, Exit, Ledger, complain, err, load_fleet, start_logging
from toolfleet_workers.cli.turn_files import BATCH_PRIORITY, TurnLine, read_turns
from toolfleet_workers.fleet import Fleet
from toolfleet_workers.hosting.signals import shutdown_signals

#: Lines in flight are bounded by their size as well as their number.
_BYTES_AT_ONCE = 16 * 1024 * 1024


def run(
    app: App,
    turns: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, allow_dash=True, help="JSON Lines; - for standard input.")
    ],
    ledger: Ledger = None,
    parallel: Annotated[int, typer.Option(min=1, help="Turns at once. A conversation's turns keep their order.")] = 100,
    tenant: Annotated[str | None, typer.Option(help="The tenant of --actor.")] = None,
    actor: Annotated[
        str | None, typer.Option(help="The id of the actor for lines that name none, as in a Batch API's output.")
    ] = None,
    role: Roles = None,
) -> None:
    """Run a file with a turn on each line, and print a line of results for each.

    It also reads the output files of OpenAI's and Anthropic's Batch APIs, as they are downloaded.
    Without a broker, the tools run in this process. Running a file again repeats no effect.

    Exit status: 0 all succeeded; 2 bad usage; 3 bad lines; 4 some calls did not succeed;
    5 some await approval or are unknown; 6 no fleet or ledger; 130 interrupted.
    """
    start_logging()
    user = actor_of(tenant, actor, role) if role or (tenant, actor) != (None, None) else None
    fleet = load_fleet(app, runs_tools=True)
    settings = fleet.settings()
    piped = str(turns) == "-"
    # It is never closed: the thread that reads it may be waiting for input when the run ends.
    file = open(0 if piped else turns, encoding="utf-8-sig", errors="surrogateescape", closefd=not piped)  # noqa: SIM115
    job = _Job(results := _take_stdout(), parallel, None if piped else turns.stat().st_size or None)
    for number in shutdown_signals():
        signal.signal(number, _interrupt_once)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            asyncio.run(job.run(fleet, ledger, read_turns(file, 4 * settings.max_turn_bytes, user)))
    except KeyboardInterrupt:
        job.summarise()
        raise typer.Exit(Exit.INTERRUPTED) from None
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), results.fileno())
        raise typer.Exit(Exit.INTERRUPTED) from None
    if job.is_empty():
        complain("The input is empty: it has no turns.")
    job.summarise()
    raise typer.Exit(job.exit_status())


def _interrupt_once(number: int, frame: object) -> None:
    """A closing terminal may signal twice, and only a second Ctrl-C means not to wait."""
    signal.signal(number, lambda *_: None)
    signal.raise_signal(signal.SIGINT)


def _take_stdout() -> TextIO:
    """Keep standard output for results. What tools and their subprocesses write goes to standard error."""
    results = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    return results


class _Job:
    def __init__(self, results: TextIO, parallel: int, size: int | None) -> None:
        self._results = results
        self._parallel = parallel
        self._size = size
        self._turns = self._replayed = self._cut_off = self._bad_lines = 0
        self._calls: Counter[State] = Counter()
        self._ledger = ""
        #: The newest turn in flight of each conversation.
        self._latest: dict[tuple[str, str], asyncio.Task[Turn | str]] = {}
        self._in_flight = self._bytes = 0
        self._room = threading.Condition()
        self._bars = Bars(self._shows_bar())

    async def run(self, fleet: Fleet, ledger: Path | None, lines: Iterator[TurnLine]) -> None:
        async with client_of(fleet, ledger) as (client, location):
            self._ledger = f" Ledger: {location}" if location else ""
            started: asyncio.Queue[tuple[TurnLine, asyncio.Task[Turn | str]] | Exception | None] = asyncio.Queue()
            loop = asyncio.get_running_loop()

            def arrive(line: TurnLine | Exception | None) -> None:
                started.put_nowait((line, self._start(client, line)) if isinstance(line, TurnLine) else line)

            threading.Thread(target=self._read, args=(lines, loop, arrive), daemon=True).start()
            try:
                with self._bars.progress as progress:
                    bar = progress.add_task("", total=self._size)
                    while item := await started.get():
                        if isinstance(item, Exception):
                            raise ConfigurationError(f"Cannot read the turns: {item}")
                        self._finish(item[0], await item[1])
                        progress.update(bar, completed=item[0].end, description=f"{self._turns:,} turns")
            except asyncio.CancelledError:
                waiting = " Waiting for the calls that have started." if location else ""
                complain(f"Interrupted; run the same file again to go on.{waiting}")
                raise
            finally:
                for task in asyncio.all_tasks() - {asyncio.current_task()}:
                    task.cancel()

    def summarise(self) -> None:
        calls = ", ".join(f"{count:,} {state}" for state, count in self._calls.most_common())
        cut_off = f", {self._cut_off:,} cut off" if self._cut_off else ""
        err.print(
            f"{self._turns:,} turns ({self._replayed:,} replayed{cut_off}), {self._bad_lines:,} bad lines. "
            f"{self._calls.total():,} calls{': ' + calls if calls else ''}.{self._ledger}",
            soft_wrap=True,
        )

    def is_empty(self) -> bool:
        return not (self._turns or self._bad_lines)

    def exit_status(self) -> Exit:
        if self._bad_lines:
            return Exit.BAD_LINES
        if any(self._calls[state] for state in (State.UNKNOWN, State.PENDING_APPROVAL, State.PENDING)):
            return Exit.CALLS_OPEN
        all_well = self._calls[State.SUCCEEDED] == self._calls.total() and not self._cut_off
        return Exit.OK if all_well else Exit.CALLS_FAILED

    def _shows_bar(self) -> bool:
        """Not among results that go to the same screen, where it would write over them."""
        return err.is_terminal and not self._results.isatty()

    def _read(self, lines: Iterator[TurnLine], loop: asyncio.AbstractEventLoop, arrive: Any) -> None:
        end = None
        with contextlib.suppress(RuntimeError):  # the run has ended
            try:
                for line in lines:
                    with self._room:
                        self._room.wait_for(lambda: self._in_flight < self._parallel and self._bytes < _BYTES_AT_ONCE)
                        self._in_flight += 1
                        self._bytes += line.size
                    loop.call_soon_threadsafe(arrive, line)
            except OSError as error:
                end = error
            loop.call_soon_threadsafe(arrive, end)

    def _start(self, client: AsyncClient, line: TurnLine) -> asyncio.Task[Turn | str]:
        key = ("", "") if line.fault else (line.options["actor"].tenant, str(line.options["conversation"]))

        async def run(earlier: asyncio.Task[Turn | str] | None) -> Turn | str:
            try:
                if earlier:
                    await earlier
                return line.fault or await self._run_turn(client, line)
            except FleetUnavailable:
                raise
            except FleetError as error:
                return str(error)
            finally:
                if self._latest.get(key) is asyncio.current_task():
                    del self._latest[key]

        self._latest[key] = task = asyncio.create_task(run(self._latest.get(key)))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())  # only the first is reported
        return task

    async def _run_turn(self, client: AsyncClient, line: TurnLine) -> Turn:
        options: dict[str, Any] = {"priority": BATCH_PRIORITY} | line.options
        if not self._shows_bar():
            return await client.run(line.response, **options)
        handle = await client.submit(line.response, **options)
        following = asyncio.create_task(self._bars.follow(handle))
        try:
            return await handle.result()
        finally:
            following.cancel()

    def _finish(self, line: TurnLine, turn: Turn | str) -> None:
        record: dict[str, Any] = {"line": line.number}
        if line.custom_id is not None:
            record["custom_id"] = line.custom_id
        if isinstance(turn, str):
            self._bad_lines += 1
            complain(f"Line {line.number}: {turn}")
            record["error"] = turn
        else:
            self._turns += 1
            self._replayed += turn.replayed
            self._cut_off += turn.cut_off is not None
            self._calls.update(result.status for result in turn.results)
            record |= {
                "conversation": turn.conversation,
                "turn": turn.turn,
                "outcome": turn.outcome,
                "replayed": turn.replayed,
                "cut_off": turn.cut_off,
                "results": [result.to_dict() for result in turn.results],
                "messages": turn.messages() if turn.format else None,
                "handed_back": turn.handed_back,
            }
        # The only bytes are images for Bedrock.
        self._results.write(json.dumps(record, default=lambda data: base64.b64encode(data).decode()) + "\n")
        self._results.flush()
        with self._room:
            self._in_flight -= 1
            self._bytes -= line.size
            self._room.notify()
