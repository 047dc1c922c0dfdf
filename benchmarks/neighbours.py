"""A healthy tenant's calls beside each bad neighbour, and throughput with the ledger across a network."""

import asyncio
import contextlib
import itertools
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import median

import httpx

from benchmarks.bad_tenants import NEIGHBOURS, Scene
from benchmarks.bench import cpu_seconds, peak_megabytes
from tests.chaos.proxy import Proxy
from tests.support.processes import ROOT, Deployment, environment
from tests.support.servers import PostgreSQL, Redis, free_port, wait_until
from tests.support.turns import USER, call, one, where
from toolfleet_contracts import Actor
from toolfleet_producers import AsyncClient

TOOLS = ("pay", "pay_sync")
#: Each tool is called for so many seconds, with this pause between two calls.
SECONDS, PAUSE = 2.5, 0.01

_numbers = itertools.count()


@contextlib.contextmanager
def deployed(delay: float = 0):
    with contextlib.ExitStack() as stack:
        postgresql, broker = stack.enter_context(PostgreSQL()), stack.enter_context(Redis())
        folder, app = stack.enter_context(tempfile.TemporaryDirectory()), "benchmarks.neighbours_app:fleet"
        fleet = stack.enter_context(Deployment(folder, app, broker.url, postgresql.url()))
        fleet.cli("migrate").check_returncode()
        url = stack.enter_context(Proxy(postgresql.port, delay)).url(postgresql.url()) if delay else postgresql.url()
        yield fleet, fleet.worker(TOOLFLEET_DATABASE_URL=url)


@contextlib.contextmanager
def served(fleet: Deployment):
    """Starts the HTTP server. Yields its port and a token, and a function that posts a call and returns its status."""
    created = fleet.cli("tokens", "create", "bench", "--purpose", "submit", "--all-tenants")
    token, port = re.search(r"tf_\S+", created.stdout)[0], free_port()
    command = [sys.executable, "-m", "toolfleet_workers", "serve", "--port", str(port)]
    with (
        subprocess.Popen(command, cwd=ROOT, env=environment(**fleet.variables), stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"Authorization": f"Bearer {token}"}) as http,
    ):

        def answers() -> bool:
            with contextlib.suppress(httpx.TransportError):
                return http.get("/healthz").is_success

        def post(tool: str) -> str:
            calls, actor = [{"name": tool, "arguments": {"n": (n := next(_numbers))}}], USER.model_dump(mode="json")
            answer = http.post("/v1/turns", json={"actor": actor, "conversation": "c", "turn": str(n), "calls": calls})
            return answer.json()["results"][0]["status"]

        try:
            wait_until(answers)
            yield (port, token), post
        finally:
            server.kill()


def _act(name: str, fleet: str, broker_url: str, database_url: str, http, begun) -> None:
    async def act() -> None:
        async with AsyncClient(fleet, broker_url=broker_url, patience_seconds=600) as client:
            await NEIGHBOURS[name].act(Scene(client, begun.set, database_url, http))

    asyncio.run(act())


def _measure(send: Callable[[str], str], statuses: Counter[str]) -> list[float]:
    """Returns the median round trip of each tool, in milliseconds."""
    medians = []
    for tool in TOOLS:
        times, end = [], time.monotonic() + SECONDS
        while (began := time.monotonic()) < end:
            statuses[send(tool)] += 1
            times.append(1000 * (time.monotonic() - began))
            time.sleep(PAUSE)
        medians.append(median(times))
    return medians


def beside_each(names: Sequence[str]) -> None:
    print("| Neighbour | Async tool | Sync tool | Healthy calls that failed | Worker's peak memory | Worker at rest |")
    processes = multiprocessing.get_context("spawn")
    for name in names:
        neighbour, statuses = NEIGHBOURS[name], Counter[str]()
        with deployed(neighbour.delay) as (fleet, worker), contextlib.ExitStack() as stack:
            client = fleet.client()
            http, send = None, lambda tool, client=client: one(client, call(tool, n=next(_numbers))).status.value
            if neighbour.over_http:
                http, send = stack.enter_context(served(fleet))
            idle, begun = _measure(send, statuses), processes.Event()
            arguments = (name, fleet.name, fleet.broker_url, fleet.database_url, http, begun)
            (process := processes.Process(target=_act, args=arguments)).start()
            stack.callback(process.kill)
            wait_until(lambda begun=begun, process=process: begun.is_set() or process.exitcode, 900)
            assert begun.is_set(), f"{name} failed"
            beside, at_rest = _measure(send, statuses), ""
            if neighbour.rests:
                before = cpu_seconds(worker.pid)
                time.sleep(5)
                at_rest = f"{(cpu_seconds(worker.pid) - before) / 5:.1%} of a core"
            cells = [f"{busy / alone:.1f} times {alone:.1f} ms" for alone, busy in zip(idle, beside, strict=True)]
            cells += [f"{statuses.total() - statuses['succeeded']}", f"{peak_megabytes(worker.pid):.0f} MB", at_rest]
            print(f"| {neighbour.title} | {' | '.join(cells)} |", flush=True)


def far() -> None:
    async def rate(fleet: Deployment, count: int, tenants: int, accounts: int) -> float:
        async with AsyncClient(fleet.name, broker_url=fleet.broker_url, patience_seconds=600) as client:
            began = time.monotonic()
            turns = await asyncio.gather(
                *(
                    client.run(
                        [call("post", account=str(n % accounts), n=next(_numbers))],
                        **where(actor=Actor(tenant=f"t{n % tenants}", id="u"), timeout=600),
                    )
                    for n in range(count)
                )
            )
            assert {turn.outcome for turn in turns} == {"complete"}
            return count / (time.monotonic() - began)

    workloads = {
        "3,000 writes of one tenant": (3000, 1, 3000),
        "3,000 writes of 1,500 tenants": (3000, 1500, 3000),
        "200 writes to one resource": (200, 1, 1),
    }
    print("| Calls/s | PostgreSQL on loopback | 5 ms away |")
    rates: dict[str, list[str]] = {title: [] for title in workloads}
    for delay in (0, 0.005):
        with deployed(delay) as (fleet, _):
            asyncio.run(rate(fleet, 300, 1, 300))
            for title, workload in workloads.items():
                rates[title].append(f"{median(asyncio.run(rate(fleet, *workload)) for _ in range(3)):,.0f}")
    for title, measured in rates.items():
        print(f"| {title} | {' | '.join(measured)} |")
