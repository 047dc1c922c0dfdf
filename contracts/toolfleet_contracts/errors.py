"""What a client raises. A call that fails is never an exception: it is a result."""

from collections.abc import Sequence

from toolfleet_contracts.calls import Call
from toolfleet_contracts.results import Result


class FleetError(Exception):
    """The base of every error that toolfleet raises to an application."""


class ConfigurationError(FleetError):
    """A setting is missing or wrong, or a server is not set up for this version."""


class UnrecognisedResponse(FleetError, ValueError):
    """The input is not a model response in any format that toolfleet reads."""


class InvalidRequest(FleetError, ValueError):
    """The request is malformed. Nothing ran."""


class TurnTooLarge(InvalidRequest):
    """The turn exceeds a limit on its size. Nothing ran."""


class NotFound(FleetError, LookupError):
    """There is no such turn or call, or this actor may not see it."""


class NotAllowed(FleetError):
    """This actor may not do that to the call, or the call's state no longer allows it."""


class FleetUnavailable(FleetError, TimeoutError):
    """No worker answered. The request may still be carried out; sending it again is safe."""


class ResultTimeout(FleetError, TimeoutError):
    """The wait ended before the results came. The turn goes on."""


class TurnConflict(FleetError):
    """This conversation and turn already name a different turn. Nothing new ran.

    If the same actor sent the stored turn, `calls` are the stored calls and `results` their results,
    which are empty while that turn still runs.
    """

    def __init__(self, message: str, calls: Sequence[Call] = (), results: Sequence[Result] = ()) -> None:
        super().__init__(message)
        self.calls = list(calls)
        self.results = list(results)


class TurnForgotten(NotFound):
    """This turn was sent before, and its record has been erased or has passed `audit_days`. Nothing new ran."""
