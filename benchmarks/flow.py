"""Limits, bulk jobs, fairness and recovery, as a mock upstream sees them."""

import asyncio
import bisect
import contextlib
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import psutil
import psycopg

from benchmarks.bench import cpu_seconds, peak_megabytes
from tests.support.processes import Deployment
from tests.support.servers import PostgreSQL, Redis, wait_until
from tests.support.turns import STRANGER, USER, call, one, run, submit
from tests.support.upstream import Upstream
from toolfleet_contracts import Result


class Api(Upstream):
    """A mock API that allows 10 requests of 100 contacts a second, refuses 1% of contacts, and sends stray 429s."""

    def __init__(self) -> None:
        self.starts: list[tuple[float, str | None]] = []
        self.accepted: list[float] = []
        self.written: Counter[int] = Counter()
        self.turned_away = self.requests = self.in_flight = 0

    async def handle(self, request: dict) -> dict:
        now = time.monotonic()
        if request["verb"] == "start":
            self.starts.append((now, request.get("tenant")))
            await asyncio.sleep(request.get("seconds", 0))
            return {}
        if request["verb"] == "pay":
            self.written[request["number"]] += 1
            await self._stay_in_flight(0.2)
            return {}
        self.requests += 1
        assert len(request["contacts"]) <= 100
        if self.requests % 40 == 0 or (len(self.accepted) >= 10 and now - self.accepted[-10] < 1):
            self.turned_away += 1
            return {"retry_after": 0.3 if self.requests % 40 == 0 else 0.05}
        self.accepted.append(now)
        refused = [contact for contact in request["contacts"] if contact % 100 == 37]
        self.written.update(set(request["contacts"]) - set(refused))
        await self._stay_in_flight(0.08)
        return {"refused": refused}

    async def _stay_in_flight(self, seconds: float) -> None:
        self.in_flight += 1
        await asyncio.sleep(seconds)
        self.in_flight -= 1


@contextlib.contextmanager
def deployed(**variables):
    with PostgreSQL() as postgresql, Redis() as broker, Api() as api, tempfile.TemporaryDirectory() as folder:
        app = "benchmarks.flow_app:fleet"
        with Deployment(folder, app, broker.url, postgresql.url(), UPSTREAM=api.port, **variables) as fleet:
            fleet.cli("migrate").check_returncode()
            yield fleet, api


def rate() -> None:
    for workers in (1, 4):
        with deployed() as (fleet, api):
            fleet.start(workers)
            client = fleet.client()
            handles = [submit(client, *[call("paced")] * 10) for _ in range(100)]
            assert {handle.result().outcome for handle in handles} == {"complete"}
        times = sorted(at for at, _ in api.starts)
        busiest = max(bisect.bisect_left(times, at + 1) - index for index, at in enumerate(times))
        sustained = (len(times) - 1) / (times[-1] - times[0])
        print(
            f"50/s on {workers} workers, {len(times):,} calls: "
            f"at most {busiest} in any second, {sustained:.1f}/s sustained."
        )


def bulk(contacts: int = 20_000) -> None:
    with deployed() as (fleet, api):
        workers, client, began = fleet.start(2), fleet.client(), time.monotonic()
        handle = submit(client, call("tag_all", count=contacts))
        wait_until(lambda: len(api.accepted) >= contacts // 300 and api.in_flight, 300)
        for worker in workers:  # both workers, so that one of them certainly has a batch in flight
            worker.kill()
        fleet.start(2)
        (result,) = handle.result().results
        seconds, told = time.monotonic() - began, {}
        while page := client.items(result.ref, actor=USER, start=len(told), limit=1000):
            told |= {item.call.arguments["contact"]: item.call.state for item in page}
    summary = {name: result.output[name] for name in ("total", "succeeded", "failed", "unknown")}
    counted = Counter(told.values())
    wrong = [c for c, state in told.items() if state != "unknown" and (state == "succeeded") != bool(api.written[c])]
    exact = not wrong and summary == {"total": len(told)} | {name: counted[name] for name in list(summary)[1:]}
    print(
        f"{contacts:,} contacts in {seconds:.0f} s: {len(api.accepted)} requests accepted and "
        f"{api.turned_away} turned away; {api.written.total():,} written, "
        f"{sum(count > 1 for count in api.written.values())} twice; "
        f"the summary {summary} is {'exact' if exact else 'WRONG'}."
    )


def fairness() -> None:
    for backlog in (5000, 50_000):
        with deployed() as (fleet, api):
            worker, client, waits = fleet.worker(), fleet.client(), []
            for _ in range(backlog // 100):
                submit(client, *[call("slow", seconds=5)] * 100)
            for _ in range(20):
                time.sleep(0.5)
                sent = time.monotonic()
                assert one(client, call("slow", seconds=0), actor=STRANGER).ok
                waits.append(1000 * (max(at for at, tenant in api.starts if tenant == STRANGER.tenant) - sent))
            print(
                f"With {backlog:,} calls of one tenant waiting, another's started after {median(waits):.0f} ms "
                f"(at most {max(waits):.0f} ms); the worker's peak memory was {peak_megabytes(worker.pid):.0f} MB."
            )


def pending(count: int = 100_000) -> None:
    with deployed() as (fleet, _), psycopg.connect(fleet.database_url, autocommit=True) as ledger:
        worker, client = fleet.worker(), fleet.client()

        def at_rest() -> str:
            time.sleep(3)
            parts = (worker.pid, ledger.execute("SELECT pg_backend_pid()").fetchone()[0])
            pids = (parts[0], psutil.Process(parts[1]).ppid())
            before = [cpu_seconds(pid) for pid in pids]
            time.sleep(20)
            used = [(cpu_seconds(pid) - spent) / 20 for pid, spent in zip(pids, before, strict=True)]
            return f"the worker uses {used[0]:.1%} of a core and PostgreSQL {used[1]:.1%}"

        print(f"With no call pending, {at_rest()}.", flush=True)
        for first in range(0, count, 1000):
            turn = run(client, *(call("ship", number=n) for n in range(first, first + 1000)))
            assert {result.status for result in turn.results} == {"pending"}
        ledger.execute("VACUUM ANALYZE")  # which autovacuum would otherwise do in the middle of the measurement
        print(f"With {count:,}, {at_rest()}. The worker's peak memory was {peak_megabytes(worker.pid):.0f} MB.")


def _pay_through_kills(fleet: Deployment, api: Api, tool: str, count: int) -> tuple[list[Result], list[int]]:
    """Returns each payment's result, and how many were in flight at each kill."""
    with ThreadPoolExecutor(20) as threads:
        worker, client = fleet.worker(), fleet.client()
        turns = [threads.submit(run, client, call(tool, number=n), timeout=300) for n in range(count)]
        in_flight = []
        for kills in (1, 2, 3):
            wait_until(lambda kills=kills: len(api.written) >= kills * count // 4 - 10, 120)
            in_flight.append(api.in_flight)
            worker.kill()
            worker = fleet.worker()
        return [turn.result().results[0] for turn in turns], in_flight


def transactional(count: int = 400) -> None:
    with deployed() as (fleet, api), psycopg.connect(fleet.database_url, autocommit=True) as database:
        database.execute("CREATE TABLE payments (number integer)")
        fleet.variables["ROWS_URL"] = fleet.database_url.replace("postgresql:", "postgresql+psycopg:")
        results, in_flight = _pay_through_kills(fleet, api, "pay_in_database", count)
        rows, different = database.execute("SELECT count(*), count(DISTINCT number) FROM payments").fetchone()
    print(
        f"{count} transactional payments, 20 at a time, the worker killed with {in_flight} in flight: "
        f"{dict(Counter(result.status.value for result in results))}; {rows} rows, {different} of them different."
    )


def payments(count: int = 400) -> None:
    with deployed() as (fleet, api):
        results, in_flight = _pay_through_kills(fleet, api, "pay", count)
    unpaid = sum(result.ok and not api.written[number] for number, result in enumerate(results))
    print(
        f"{count} payments, 20 at a time, the worker killed with {in_flight} in flight: "
        f"{count - len(results)} unanswered, "
        f"{sum(times > 1 for times in api.written.values())} paid twice, {unpaid} falsely called paid; "
        f"{dict(Counter(result.status.value for result in results))}."
    )
