import contextlib
import secrets

import pytest

from tests.apps.conformance import build
from tests.clients.front import Front
from toolfleet_workers.server.access import Backend


@contextlib.contextmanager
def served(folder, **settings):
    """A server in front of an embedded worker. Its `direct` client uses that worker's broker."""
    fleet = build(f"f{secrets.token_hex(4)}", folder)
    embedded = fleet.testing(**settings)
    with embedded as client:
        worker = embedded.worker
        with Front(Backend(fleet.registry, worker.settings, worker.database, client.aio)) as front:
            front.direct, front.folder = client, folder
            yield front


@pytest.fixture(scope="module")
def shared_front(tmp_path_factory):
    with served(tmp_path_factory.mktemp("front")) as front:
        yield front


@pytest.fixture
def front(shared_front):
    shared_front.script, shared_front.paths, shared_front.max_body = [], [], None
    return shared_front
