import pytest

from toolfleet_contracts import Image
from toolfleet_workers import Fleet

_paid = []


@pytest.fixture(scope="module")
def client():
    fleet = Fleet("formats")

    @fleet.tool
    def pay(to: str = "nobody", amount: float = 0):
        """Pay. Every argument is optional, so that any part of a call would pass for a call."""
        _paid.append((to, amount))
        return {"paid": amount}

    @fleet.tool(effect="read")
    def photo():
        """Take a photo."""
        return ["The kettle", Image.from_bytes(b"\x89PNG\xff\xfe")]

    with fleet.testing() as client:
        yield client


@pytest.fixture
def paid():
    _paid.clear()
    return _paid
