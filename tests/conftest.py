import contextlib
import gc
import os
import secrets
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support import servers
from tests.support.processes import Deployment
from toolfleet_workers import Fleet
from toolfleet_workers.ledger import migrations
from toolfleet_workers.ledger.database import Database

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collectstart():
    gc.disable()


def pytest_collection_finish():
    """The tests' imports make a million lasting objects, which the garbage collector would scan again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def child_processes_get_signals():
    """A shell's `&` makes the tests ignore SIGINT and SIGQUIT, and nohup SIGHUP. Child processes would inherit that.

    A handler is not inherited, so one that does nothing keeps this process as it was and gives children the default.
    """
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("TOOLFLEET_", "SENTRY_")):
            monkeypatch.delenv(name)


@contextlib.contextmanager
def running(server):
    """A missing server skips the test, except in CI."""
    try:
        server.__enter__()
    except servers.MissingServer as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))
    try:
        yield server
    finally:
        server.__exit__()


@pytest.fixture(scope="session")
def redis_server():
    with running(servers.Redis()) as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq_server():
    with running(servers.RabbitMQ()) as server:
        yield server


@pytest.fixture(scope="session")
def postgresql_server():
    with running(servers.PostgreSQL()) as server:
        yield server


@pytest.fixture(scope="session")
def postgresql_url(postgresql_server):
    """A migrated ledger that tests share, each under a fleet name of its own."""
    url = postgresql_server.new_database()
    with contextlib.closing(Database(url)) as database:
        migrations.migrate(database)
    return url


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """Each ledger in turn. The tests that use it are the ledger's conformance suite."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/ledger.db"
    return request.getfixturevalue("postgresql_url")


@pytest.fixture(params=["redis", "rabbitmq"])
def broker_url(request):
    return request.getfixturevalue(f"{request.param}_server").url


@pytest.fixture
def fleet():
    return Fleet(f"f{secrets.token_hex(4)}")


@pytest.fixture
def start(fleet, database_url):
    """Call it, with any settings, once the tools are registered. It returns a client of an embedded worker."""
    with contextlib.ExitStack() as stack:

        def start(**settings):
            start.embedded = fleet.testing(database_url=database_url, **settings)
            return stack.enter_context(start.embedded)

        yield start


@pytest.fixture
def deploy(tmp_path, redis_server, postgresql_url):
    """Call it with an app for a `Deployment`, by default on Redis and PostgreSQL."""
    with contextlib.ExitStack() as stack:

        def deploy(app, broker_url=redis_server.url, database_url=postgresql_url, **variables):
            variables = {"TOOLFLEET_REDIS_URL": redis_server.url} | variables
            return stack.enter_context(Deployment(tmp_path, app, broker_url, database_url, **variables))

        yield deploy
