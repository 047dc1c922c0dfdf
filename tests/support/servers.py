"""Real Redis, PostgreSQL and RabbitMQ servers on loopback, for tests, the chaos harness and benchmarks."""

import contextlib
import glob
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import redis
from kombu import Connection


class MissingServer(Exception):
    pass


def program(name, package, *folders):
    found = [path for folder in folders for path in sorted(glob.glob(f"{folder}/{name}"), reverse=True)]
    if not (path := found[0] if found else shutil.which(name)):
        raise MissingServer(f"{name} is not installed: `apt-get install {package}`, or put it on PATH")
    return path


def free_port():
    """Return a free port below the ephemeral range, so that no outgoing connection takes it during a restart."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 10_000 + secrets.randbelow(22_000)))
            return probe.getsockname()[1]


def wait_until(condition, seconds=30, what=None):
    """Poll the condition, and return its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what or condition}")
        time.sleep(0.02)
    return value


class Server:
    stop_signal = signal.SIGTERM

    def __init__(self):
        self.port = free_port()
        self.folder = None
        self.process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="toolfleet-server-"))
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def prepare(self):
        pass

    def spawn(self, *command, **options):
        with open(self.folder / "log", "ab") as log:
            return subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                start_new_session=True,
                **options,
            )

    def start(self):
        self.process = self.launch()

        def up():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            with contextlib.suppress(Exception):
                self.ping()
                return True

        wait_until(up, 120, type(self).__name__)

    def stop(self):
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, self.stop_signal)
            self.process.wait()

    def restart(self):
        self.stop()
        self.start()


def make_certificate(folder):
    """Returns a file with a key and a self-signed certificate for 127.0.0.1."""
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout pem -out pem -subj /CN=test"
    command = [program("openssl", "openssl"), "req", *options.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "pem"


class Redis(Server):
    """A Redis server that keeps nothing on disk, so a restart also flushes it. A certificate turns TLS on."""

    stop_signal = signal.SIGKILL

    def __init__(self, password=None, certificate=None):
        super().__init__()
        self.password, self.certificate = password, certificate

    @property
    def url(self):
        login = f":{self.password}@" if self.password else ""
        return f"{'rediss' if self.certificate else 'redis'}://{login}127.0.0.1:{self.port}/0"

    def arguments(self):
        settings = {"bind": "127.0.0.1", "port": self.port, "save": ""}
        settings |= {"repl-diskless-sync-delay": 0, "repl-diskless-load": "swapdb"}
        if self.password:
            settings |= {"requirepass": self.password, "masterauth": self.password}
        if self.certificate:
            settings |= {"port": 0, "tls-port": self.port, "tls-auth-clients": "no", "tls-replication": "yes"}
            settings |= {f"tls-{kind}-file": self.certificate for kind in ("cert", "key", "ca-cert")}
        return [word for name, value in settings.items() for word in (f"--{name}", value)]

    def launch(self):
        return self.spawn(program("redis-server", "redis-server"), *self.arguments())

    def command(self, *words):
        trust = {"ssl_ca_certs": self.certificate} if self.certificate else {}
        with redis.Redis.from_url(self.url, **trust) as client:
            return client.execute_command(*words)

    def ping(self):
        self.command("PING")

    def follow(self, primary):
        self.command("REPLICAOF", "127.0.0.1", primary.port)
        wait_until(lambda: self.command("INFO", "replication").get("master_link_status") == "up", 60, "the replica")


class PostgreSQL(Server):
    """A PostgreSQL server with default settings, including synchronous commit. Stopping it simulates a crash."""

    def __init__(self, **settings):
        super().__init__()
        self.settings = settings
        self.as_user = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.geteuid() == 0 else {}

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"t{secrets.token_hex(6)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def program(self, name):
        return program(name, "postgresql", "/usr/lib/postgresql/*/bin")

    def prepare(self):
        if self.as_user:
            shutil.chown(self.folder, "nobody")
        self.run("initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")

    def run(self, name, *options):
        assert self.spawn(self.program(name), *options, **self.as_user).wait() == 0, (self.folder / "log").read_text()

    def launch(self):
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": "", **self.settings}
        options = [f"--{name}={value}" for name, value in settings.items()]
        return self.spawn(self.program("postgres"), "-D", "data", *options, **self.as_user)

    def ping(self):
        psycopg.connect(self.url(), connect_timeout=2).close()

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()


class RabbitMQ(Server):
    """The version that `.ci/rabbitmq-4` installs, or else the system's. `system` reverses that order."""

    stop_signal = signal.SIGKILL

    def __init__(self, system=False):
        super().__init__()
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        # Debian's wrapper on PATH would switch user and use the system's folders.
        self.folders = [f"{cache}/toolfleet/rabbitmq/bin", "/usr/lib/rabbitmq/bin"][:: -1 if system else 1]
        self.mapper = None
        self.mapper_port, self.node_port = free_port(), free_port()

    @property
    def url(self):
        return f"amqp://guest:guest@127.0.0.1:{self.port}//"

    def prepare(self):
        self.server = program("rabbitmq-server", "rabbitmq-server", *self.folders)
        (self.folder / "plugins").write_text("[].")
        (self.folder / "rabbitmq.conf").write_text(f"listeners.tcp.1 = 127.0.0.1:{self.port}\n")
        # Left to itself, Erlang starts a port mapper that outlives the server.
        epmd = program("epmd", "rabbitmq-server", Path(self.server).parent)
        self.mapper = self.spawn(epmd, "-port", self.mapper_port, "-address", "127.0.0.1")

    def launch(self):
        environment = {
            "PATH": f"{Path(self.server).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": self.folder,
            "LANG": "C.UTF-8",
            "ERL_EPMD_PORT": self.mapper_port,
            "RABBITMQ_NODENAME": f"t{self.port}@localhost",
            "RABBITMQ_DIST_PORT": self.node_port,
            "RABBITMQ_CONF_ENV_FILE": self.folder / "none",
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder,
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false +sbwt none +sbwtdcpu none +sbwtdio none "
            "-kernel inet_dist_use_interface {127,0,0,1}",
        }
        return self.spawn(self.server, env={name: str(value) for name, value in environment.items()})

    def ping(self):
        with Connection(self.url, connect_timeout=2) as connection:
            connection.ensure_connection(max_retries=0)

    def __exit__(self, *exc_info):
        super().__exit__()
        if self.mapper:
            self.mapper.kill()
            self.mapper.wait()
