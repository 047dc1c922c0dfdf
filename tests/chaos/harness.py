"""A chaos run: the workload goes in slices, and each slice meets one fault while its calls are in flight."""

import contextlib
import itertools
import random
import signal
import subprocess
import sys
import time

import psycopg

from tests.chaos import producer
from tests.chaos.proxy import Proxy
from tests.chaos.upstream import Bank
from tests.chaos.verdict import FINAL, judge
from tests.chaos.workload import plan
from tests.support.processes import ROOT, Deployment, environment
from tests.support.servers import wait_until
from toolfleet_producers.encryption import new_key

APP = "tests.chaos.app:fleet"
LEASE = 2
TEAMS = ("north", "south")


class Run:
    """One chaos run. It needs servers of its own, since it restarts them. `broker` is `redis` or a RabbitMQ.

    A run on RabbitMQ is encrypted.
    """

    def __init__(self, folder, postgresql, redis, broker, seed, **variables):
        self.folder, self.seed, self.variables = folder, seed, variables
        self.postgresql, self.redis, self.broker = postgresql, redis, broker
        self.chance = random.Random(seed)
        self.keys = [] if broker is redis else [new_key(), new_key()]
        self.faults = {
            "worker killed": self.kill_worker,
            "every message delivered twice": (folder / "twice").touch,
            **self._other_faults(),
        }

    def _other_faults(self):
        faults = {
            "worker paused past its lease": self.pause_worker,
            "fleet paused and resumed": self.pause_fleet,
            "worker terminated": self.terminate_worker,
            "Redis flushed and restarted": self.redis.restart,
            "PostgreSQL crashed and restarted": self.postgresql.restart,
            "commit succeeded but reported an error": self.lose_commit_replies,
            "ledger connections went silent": lambda: self.ledger_proxy.go_silent(),
            "broker connections went silent": lambda: self.broker_proxy.go_silent(),
            "producer killed and restarted": self.restart_producer,
            "a conversation erased": self.erase_conversation,
        }
        if self.broker is not self.redis:
            faults["RabbitMQ killed and restarted"] = self.broker.restart
            faults["encryption keys rotated"] = self.rotate_keys
        return faults

    def schedule(self, count):
        """Return `count` faults, going through every kind in shuffled order before repeating one."""
        rounds = (self.chance.sample(sorted(self.faults), len(self.faults)) for _ in itertools.count())
        return list(itertools.islice(itertools.chain.from_iterable(rounds), count))

    def run(self, calls, schedule, verdict, log=lambda line: None):
        self.calls, self.turns = calls, (turns := plan(self.seed, calls))
        with contextlib.ExitStack() as stack:
            self._start(stack)
            for number, fault in enumerate(schedule, 1):
                seconds = self._survive(fault, allowed=len(turns) * number // len(schedule))
                verdict.faults[fault] += 1
                verdict.recovery[fault] = max(verdict.recovery[fault], seconds)
                log(f"{number:3}/{len(schedule)} {fault}: the turns in flight had results after {seconds:.1f} s")
            client = self.deployment.client(broker_url=self.broker.url, encryption_keys=",".join(self.keys))
            time.sleep(2 * LEASE)  # for late results, and for any duplicate effect that is still on its way
            self.bank.effects.update(name for (name,) in self._in_database("SELECT name FROM chaos_rows"))
            judge(verdict, self.bank, turns, producer.stored(self.folder), client)
        return verdict

    def _in_database(self, statement):
        with psycopg.connect(self.deployment.database_url, target_session_attrs="read-write") as connection:
            found = connection.execute(statement)
            return found.fetchall() if found.description else []

    def _urls(self, stack):
        """Return the URLs by which the fleet reaches its broker and its ledger."""
        self.ledger_proxy = stack.enter_context(Proxy(self.postgresql.port))
        self.broker_proxy = stack.enter_context(Proxy(self.broker.port))
        return self.broker_proxy.url(self.broker.url), self.ledger_proxy.url(self.postgresql.new_database())

    def _start(self, stack):
        self.bank = stack.enter_context(Bank())
        urls = self._urls(stack)
        settings = {
            "TOOLFLEET_LEASE_SECONDS": LEASE,
            "TOOLFLEET_REDIS_URL": self.redis.url,
            "TOOLFLEET_CONCURRENCY": 20,
            "TOOLFLEET_EXTRA_CONCURRENCY": 20,
            "TOOLFLEET_ENCRYPTION_KEYS": ",".join(self.keys),
        }
        variables = settings | {"TOOLFLEET_BACKOFF_SECONDS": 0.1, "UPSTREAM": self.bank.port} | self.variables
        self.deployment = stack.enter_context(Deployment(self.folder, APP, *urls, **variables))
        assert self.deployment.cli("migrate").returncode == 0
        self._in_database("CREATE TABLE chaos_rows (name text)")
        self.bank.client = self.deployment.client(patience_seconds=600, encryption_keys=",".join(self.keys)).aio
        self.workers = [self._start_worker(team) for team in TEAMS]
        for worker in self.workers:
            worker.wait_ready()
        if self.broker is not self.redis:
            time.sleep(3)  # RabbitMQ 3.10 never recovers a quorum queue if it is killed just after declaring it
        (self.folder / producer.ALLOWANCE).write_text("0")
        self._start_producer()
        stack.callback(self._stop_producer)

    def _survive(self, fault, allowed):
        def finished():
            assert all(worker.alive for worker in self.workers), "a worker died by itself"
            assert not self.producer.poll(), "the producer died by itself"
            return len(producer.whole_lines(self.folder)) >= allowed or time.sleep(0.2)

        requests = self.bank.requests + self.chance.randint(5, 25)
        (self.folder / producer.ALLOWANCE).write_text(str(allowed))
        wait_until(lambda: self.bank.requests >= requests, 60, "calls to be in flight")
        struck = time.monotonic()
        self.faults[fault]()
        wait_until(finished, 150, f"work to resume after: {fault}")
        seconds = time.monotonic() - struck
        (self.folder / "twice").unlink(missing_ok=True)
        for worker in self.workers:
            worker.wait_ready()
        return seconds

    def _replace_a_worker(self):
        place = self.chance.randrange(len(TEAMS))
        leaving, self.workers[place] = self.workers[place], self._start_worker(TEAMS[place])
        return leaving

    def _start_worker(self, team):
        return self.deployment.worker(wait=False, TOOLFLEET_TEAM=team)

    def kill_worker(self):
        self._replace_a_worker().kill()

    def terminate_worker(self):
        assert self._replace_a_worker().terminate(60) == 0

    def pause_worker(self):
        paused = self.chance.choice(self.workers)
        paused.signal(signal.SIGSTOP)
        time.sleep(2 * LEASE)
        paused.signal(signal.SIGCONT)

    def pause_fleet(self):
        for action in ("pause", "resume"):
            assert self.deployment.cli(action).returncode == 0

    def erase_conversation(self):
        """It is the newest whose results cannot change, and has a keyed call if any has, for later calls to repeat."""
        ended = [
            self.turns[number]
            for number, results in producer.stored(self.folder).items()
            if all(each["status"] in FINAL and each["tool"] != "bulk" and each["undo"] != "unknown" for each in results)
        ]
        for planned in sorted(ended, key=lambda each: (any(c.name == "keyed" for c in each.calls), each.number))[-1:]:
            named = ("--tenant", planned.actor.tenant, "--conversation", planned.options["conversation"])
            assert self.deployment.cli("erase", *named, "--yes").returncode == 0

    def rotate_keys(self):
        self.keys.reverse()
        self.deployment.variables["TOOLFLEET_ENCRYPTION_KEYS"] = ",".join(self.keys)
        for place, team in enumerate(TEAMS):
            leaving, self.workers[place] = self.workers[place], self._start_worker(team).wait_ready()
            assert leaving.terminate(60) == 0
        wait_until(lambda: self.deployment.cli("keys", "rotate").returncode == 0, 30, "the rotation")

    def lose_commit_replies(self):
        self.ledger_proxy.lose_commit_replies(5)
        assert self.ledger_proxy.commit_lost.wait(30)

    def restart_producer(self):
        self._stop_producer()
        self._start_producer()

    def _start_producer(self):
        command = [sys.executable, "-m", producer.__name__, str(self.seed), str(self.calls)]
        self.producer = subprocess.Popen(command, cwd=ROOT, env=environment(**self.deployment.variables))

    def _stop_producer(self):
        self.producer.kill()
        self.producer.wait()


class FailoverRun(Run):
    """A run on a `PostgreSQLWithStandby`, and a `RedisWithSentinels` that is the broker and counts the rates."""

    def __init__(self, folder, postgresql, redis, seed):
        super().__init__(folder, postgresql, redis, redis, seed)

    def _other_faults(self):
        return {
            "Redis's primary killed, under Sentinel": self.redis.kill_primary,
            "Redis's primary demoted by Sentinel": self.redis.demote_primary,
            "PostgreSQL crashed and its standby promoted": self.postgresql.crash_primary,
        }

    def _urls(self, stack):
        return self.redis.url, self.postgresql.new_database()
