import secrets

import pytest

from tests.server.site import Site
from toolfleet_workers import Fleet


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def ledger_url(request, tmp_path_factory):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path_factory.mktemp('ledger')}/ledger.db"
    return request.getfixturevalue("postgresql_url")


@pytest.fixture(scope="module")
def shared_site(ledger_url):
    with Site(Fleet(f"f{secrets.token_hex(4)}"), ledger_url, max_turn_bytes=300_000, max_turn_calls=100) as site:
        yield site


@pytest.fixture
def site(shared_site):
    """A server on each kind of ledger. A module's tests share its calls, but the bank's counts start at zero."""
    bank = shared_site.bank
    for record in (bank.paid, bank.echoed, bank.mailed, bank.open):
        record.clear()
    return shared_site


@pytest.fixture
def new_site(fleet, tmp_path):
    """A server with an empty ledger."""
    with Site(fleet, f"sqlite:///{tmp_path}/ledger.db") as site:
        yield site
