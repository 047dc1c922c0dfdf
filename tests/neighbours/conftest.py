import contextlib
import threading

import pytest

from toolfleet_workers import Observer


class Errors(Observer):
    def __init__(self):
        self.seen = []

    def raised(self, error, place):
        self.seen.append((error, place))


@pytest.fixture
def gate():
    """Misbehaving code waits for it. It opens when the test ends."""
    return threading.Event()


@pytest.fixture
def start(fleet, gate):
    """Like the general one, on SQLite only. `start.errors` gets what is reported to observers."""
    with contextlib.ExitStack() as stack:

        def start(**settings):
            embedded = fleet.testing(**settings)
            client = stack.enter_context(embedded)
            stack.callback(gate.set)
            start.worker, start.errors = embedded.worker, (errors := Errors()).seen
            embedded.worker.observers.add(errors)
            return client

        yield start
