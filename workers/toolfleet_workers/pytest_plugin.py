"""The `start_fleet` fixture. pytest loads this wherever toolfleet is installed, so it imports none of toolfleet."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from toolfleet_workers.fleet import Fleet
    from toolfleet_workers.hosting.testing import ClientForTests


@pytest.fixture
def start_fleet() -> Iterator[Callable[..., "ClientForTests"]]:
    """`start_fleet(fleet, ...)` takes the arguments of `fleet.testing()`, and returns a client for this test."""
    with contextlib.ExitStack() as stack:

        def start(fleet: "Fleet", /, *arguments: Any, **options: Any) -> "ClientForTests":
            return stack.enter_context(fleet.testing(*arguments, **options))

        yield start
