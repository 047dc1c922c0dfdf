import asyncio
import contextlib

import pytest

from tests.apps.counter import entries
from tests.chaos.harness import FailoverRun, Run
from tests.chaos.proxy import Proxy
from tests.chaos.verdict import Verdict
from tests.conftest import running
from tests.support.replicated import PostgreSQLWithStandby, RedisWithSentinels
from tests.support.servers import PostgreSQL, RabbitMQ, Redis
from tests.support.turns import call, where

pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def chaos(tmp_path):
    with contextlib.ExitStack() as stack:
        postgresql, redis = stack.enter_context(running(PostgreSQL())), stack.enter_context(running(Redis()))

        def chaos(on_rabbitmq=False, **variables):
            broker = stack.enter_context(running(RabbitMQ(system=True))) if on_rabbitmq else redis
            return Run(tmp_path, postgresql, redis, broker, seed=7, **variables)

        yield chaos


def test_the_promises_hold_through_every_fault_on_redis(chaos):
    run = chaos()
    verdict = run.run(1500, run.schedule(len(run.faults)), Verdict())
    assert (verdict.violations, verdict.unknown_with_receipts) == ({}, 0)
    assert verdict.statuses["succeeded"] > verdict.statuses.total() / 2


def test_the_promises_hold_through_the_brokers_faults_on_rabbitmq(chaos):
    faults = [
        "RabbitMQ killed and restarted",
        "worker killed",
        "encryption keys rotated",
        "every message delivered twice",
    ]
    verdict = chaos(on_rabbitmq=True).run(450, faults, Verdict())
    assert verdict.violations == {}
    assert verdict.statuses["succeeded"] > verdict.statuses.total() / 2


def test_the_promises_hold_through_failovers_of_redis_and_postgresql(tmp_path):
    with running(PostgreSQLWithStandby()) as postgresql, running(RedisWithSentinels()) as redis:
        run = FailoverRun(tmp_path, postgresql, redis, seed=7)
        faults = ["PostgreSQL crashed and its standby promoted", "Redis's primary demoted by Sentinel"]
        verdict = run.run(300, faults, Verdict())
    assert verdict.violations == {}
    assert verdict.statuses["succeeded"] > verdict.statuses.total() / 2


def test_the_harness_fails_a_fleet_that_runs_lost_writes_again(chaos):
    verdict = chaos(WITHOUT_GUARD=1).run(600, ["worker killed"] * 4, Verdict())
    assert "duplicate effects" in verdict.violations


async def test_large_transactions_whose_commits_report_errors_repeat_nothing(deploy, postgresql_server, postgresql_url):
    """The turns are sent in a burst, so that two transactions are in flight at once."""
    with Proxy(postgresql_server.port) as proxy:
        fleet = deploy("tests.apps.counter:fleet", database_url=proxy.url(postgresql_url))
        fleet.worker("--concurrency", "1000")
        client, names = fleet.client().aio, [str(n) for n in range(3000)]
        burst = asyncio.gather(*(client.run([call("write", name=name)], **where(timeout=200)) for name in names))
        for _ in range(8):
            proxy.lose_commit_replies(1)
            await asyncio.wait([burst], timeout=0.4)
        assert [turn.results[0].output["name"] for turn in await burst] == names
    assert sorted(entry["name"] for entry in entries(fleet.folder)) == sorted(names)
    assert "Cannot use the ledger" in fleet.workers[0].output()
