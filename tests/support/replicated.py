"""Servers that fail over: Redis under Sentinel, and PostgreSQL with a synchronous standby."""

import contextlib
import shutil

import psycopg
import redis

from tests.support.servers import PostgreSQL, Redis, wait_until


class Group:
    """Servers that start and stop together."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.start(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()


class Sentinel(Redis):
    def __init__(self, primary, quorum, password):
        super().__init__(password, primary.certificate)
        self.watching = [
            f"monitor shop 127.0.0.1 {primary.port} {quorum}",
            f"auth-pass shop {primary.password}",
            "down-after-milliseconds shop 1000",
            "failover-timeout shop 3000",
        ]

    def prepare(self):
        (self.folder / "conf").write_text("".join(f"sentinel {line}\n" for line in self.watching))

    def arguments(self):
        return ["conf", "--sentinel", *super().arguments()]


class RedisWithSentinels(Group):
    """A primary, a replica and their Sentinels. The Sentinels have a password of their own."""

    def __init__(self, sentinels=3, certificate=None):
        self.nodes = [Redis("planted-node", certificate) for _ in range(2)]
        self.sentinels = [Sentinel(self.nodes[0], sentinels // 2 + 1, "planted-sentinel") for _ in range(sentinels)]

    @property
    def url(self):
        certificate = self.nodes[0].certificate
        scheme, trust = ("sentinels", f"&ssl_ca_certs={certificate}") if certificate else ("sentinel", "")
        hosts = ";".join(f"{scheme}://:planted-node@127.0.0.1:{each.port}/1" for each in self.sentinels)
        return f"{hosts}?master_name=shop&sentinel_password=planted-sentinel{trust}"

    def start(self, stack):
        primary, replica = map(stack.enter_context, self.nodes)
        replica.follow(primary)
        for sentinel in self.sentinels:
            stack.enter_context(sentinel)

    def primary(self):
        """The node that the Sentinels name, or None while they disagree."""
        ports = {int(each.command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "shop")[1]) for each in self.sentinels}
        return next((node for node in self.nodes if {node.port} == ports), None)

    def kill_primary(self):
        """Returns once the replica has taken over, and the old primary is back as its replica."""
        old = self._settled_primary()
        old.stop()
        new = self._successor(old)
        old.start()
        old.follow(new)

    def demote_primary(self):
        """A planned failover, in which the old primary stays up and keeps its connections."""

        def accepted():
            with contextlib.suppress(redis.ResponseError):  # the Sentinel has not seen the replica lately
                return self.sentinels[0].command("SENTINEL", "FAILOVER", "shop")

        old = self._settled_primary()
        wait_until(accepted, 60)
        old.follow(self._successor(old))

    def _settled_primary(self):
        def all_know_each_other():
            known = [each.command("INFO", "sentinel")["master0"] for each in self.sentinels]
            return all((each["slaves"], each["sentinels"]) == (1, len(self.sentinels)) for each in known)

        wait_until(all_know_each_other, 60)
        return wait_until(self.primary, 60)

    def _successor(self, old):
        return wait_until(lambda: (new := self.primary()) is not old and new, 90, "the Sentinels to name a new primary")


class PostgreSQLNode(PostgreSQL):
    def __init__(self, primary=None):
        super().__init__(synchronous_standby_names="standby", wal_keep_size="256MB")
        self.primary = primary

    def prepare(self):
        if not self.primary:
            super().prepare()
            return
        if self.as_user:
            shutil.chown(self.folder, "nobody")
        shutil.rmtree(self.folder / "data", ignore_errors=True)
        source = f"{self.primary.url()}?application_name=copy"
        self.run("pg_basebackup", "-D", "data", "-d", source, "--checkpoint=fast", "--no-sync", "--no-manifest")
        (self.folder / "data" / "standby.signal").touch()
        self.settings["primary_conninfo"] = f"{self.primary.url()}?application_name=standby"


class PostgreSQLWithStandby(Group):
    def start(self, stack):
        self.primary = stack.enter_context(PostgreSQLNode())
        self.standby = stack.enter_context(PostgreSQLNode(self.primary))

    def new_database(self):
        """Its URL names the standby first, so that a client must pass over it."""
        hosts = f"@127.0.0.1:{self.standby.port},127.0.0.1:{self.primary.port}/"
        return self.primary.new_database().replace(f"@127.0.0.1:{self.primary.port}/", hosts)

    def crash_primary(self):
        """Promotes the standby, and makes the old primary its standby. Commits wait until that one follows."""
        self.primary.stop()
        self.primary, self.standby = self.standby, self.primary
        with psycopg.connect(self.primary.url(), autocommit=True) as connection:
            assert connection.execute("SELECT pg_promote()").fetchone() == (True,)
        self.standby.primary = self.primary
        self.standby.prepare()
        self.standby.start()
