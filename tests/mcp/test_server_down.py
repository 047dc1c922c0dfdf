"""A mounted server that is down when the application loads."""

import contextlib
import socket
import threading

import pytest
import uvicorn

from tests.mcp.test_mounting import paged_server
from tests.support.servers import wait_until
from tests.support.turns import STRANGER, call, one
from toolfleet_workers import Fleet, mounts


class Web:
    def __init__(self, port):
        self.port, self.seen, self.url = port, [], f"http://127.0.0.1:{port}/mcp"

    @contextlib.contextmanager
    def running(self):
        app = paged_server(self.seen).streamable_http_app()
        web = uvicorn.Server(uvicorn.Config(app, port=self.port, log_config=None, ws="none"))
        (thread := threading.Thread(target=web.run, daemon=True)).start()
        wait_until(lambda: web.started, 30, "the server to start")
        try:
            yield
        finally:
            web.should_exit = True
            thread.join()


@pytest.fixture
def web():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return Web(listener.getsockname()[1])


def load(web, database_url):
    fleet = Fleet("mounting", database_url=database_url)
    mounted = fleet.mount(web.url, only=["second"], retries=1)
    for tool in mounted.values():
        tool.authorize(lambda ctx, args: ctx.actor != STRANGER)
    mounted["second"].check(lambda ctx, args: None)

    @fleet.bulk(mounted["second"])
    def each():
        """Call it once."""
        yield [{}]

    fleet.add_tool(name="own", description="Its own.", schema={}, handler=lambda ctx, args: "mine")
    return fleet


def test_the_other_tools_work_if_it_has_never_been_up(web, tmp_path):
    fleet = load(web, f"sqlite:///{tmp_path}/ledger.db")
    assert (list(fleet.tools), "at 127.0.0.1" in fleet.mounts.faults[0]) == (["own"], True)
    with fleet.embedded() as client:
        assert (one(client, call("own")).ok, one(client, call("second")).code) == (True, "TOOL_NOT_AVAILABLE")


def test_its_tools_are_remembered_with_their_hooks_and_work_once_it_is_back(web, tmp_path):
    url = f"sqlite:///{tmp_path}/ledger.db"
    with web.running(), load(web, url).embedded():
        pass
    with mounts.memory_first():
        assert not load(web, url).mounts.faults
    with load(web, url).embedded(backoff_seconds=0.01) as client:
        assert one(client, call("second")).code == "RETRIES_EXHAUSTED"
        with web.running():
            assert one(client, call("second")).output == "done"
            assert one(client, call("second"), actor=STRANGER).status == "rejected"
    assert len(web.seen) == 1
