"""Named moments in a call's path at which a test can crash or pause a worker. They do nothing otherwise."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any


class FaultPoint(Enum):
    #: A turn has arrived and is not yet validated. The subject is its request.
    TURN_RECEIVED = auto()
    #: The scheduler has made its changes and not yet committed them. The subject is the `Transaction`.
    BEFORE_COMMIT = auto()
    #: The scheduler has committed and not yet acted on it. The subject is the `Transaction`.
    AFTER_COMMIT = auto()
    #: Results are encoded and not yet published. The subject is the list of encoded replies.
    BEFORE_REPLY = auto()


#: A test appends to this list. Each function is called with the point and its subject.
injected: list[Callable[[FaultPoint, Any], None]] = []


def reach(point: FaultPoint, subject: object) -> None:
    for fault in injected:
        fault(point, subject)
