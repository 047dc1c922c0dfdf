"""A fleet whose tool leaves reference cycles behind, as an HTTP client's responses do."""

import os
import weakref

from toolfleet_workers import Fleet

fleet = Fleet(os.environ["FLEET"])
responses = weakref.WeakSet()


class Response:
    def __init__(self):
        self.stream = self
        responses.add(self)


@fleet.tool(effect="read")
async def download() -> int:
    """Leave a cycle behind."""
    Response()
    return len(responses)


@fleet.tool(effect="read")
async def uncollected() -> int:
    """Count the cycles that are still there."""
    return len(responses)
