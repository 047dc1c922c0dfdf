"""Turning a worker's reply into a value or an exception."""

from typing import TypeVar

from toolfleet_contracts import Call, FleetError, TurnConflict, errors
from toolfleet_contracts.messages import Reply

T = TypeVar("T")

_ERRORS = {name: each for name, each in vars(errors).items() if isinstance(each, type) and issubclass(each, FleetError)}


def value_or_raise(reply: Reply, value: T | None) -> T:
    """Return `value`, the field of `reply` that the caller wants. If the worker refused, raise its error."""
    if failure := reply.failure:
        if failure.error == TurnConflict.__name__:
            calls = [Call(call.name, call.arguments, call.id) for call in failure.calls or ()]
            raise TurnConflict(failure.message, calls, (reply.report and reply.report.results) or ())
        raise _ERRORS.get(failure.error, FleetError)(failure.message)
    if value is None:
        raise FleetError("The worker's reply lacks what was asked for.")
    return value
