import pytest

from tests.openapi.mock_api import MockApi


@pytest.fixture
def database_url(tmp_path):
    """One ledger is enough here, since a mount adds nothing to it."""
    return f"sqlite:///{tmp_path}/ledger.db"


@pytest.fixture
def api():
    with MockApi() as server:
        yield server


@pytest.fixture
def elsewhere():
    """Another origin, which nothing may reach."""
    with MockApi() as server:
        yield server
    assert server.requests == []
