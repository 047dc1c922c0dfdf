"""What went wrong with a request, as an HTTP status and a stable code."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from toolfleet_contracts import (
    ConfigurationError,
    FleetError,
    FleetUnavailable,
    InvalidRequest,
    NotAllowed,
    NotFound,
    TurnConflict,
    TurnForgotten,
    TurnTooLarge,
    UnrecognisedResponse,
)
from toolfleet_workers.ledger.database import LedgerUnavailable
from toolfleet_workers.lifecycle.approval import Forbidden

log = logging.getLogger("toolfleet.server")

PROBLEM_TYPE = "application/problem+json"

#: Subclasses come before their bases.
_OF_ERROR: dict[type[Exception], tuple[int, str]] = {
    TurnTooLarge: (413, "TOO_LARGE"),
    InvalidRequest: (422, "INVALID_REQUEST"),
    UnrecognisedResponse: (422, "UNRECOGNISED_RESPONSE"),
    TurnForgotten: (410, "TURN_FORGOTTEN"),
    NotFound: (404, "NOT_FOUND"),
    Forbidden: (403, "FORBIDDEN"),
    NotAllowed: (409, "WRONG_STATE"),
}
_OF_STATUS = {404: "NOT_FOUND", 405: "METHOD_NOT_ALLOWED"}


class Refusal(FleetError):
    def __init__(
        self, status: int, code: str, detail: str, headers: Mapping[str, str] | None = None, **more: Any
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.headers = headers
        #: Further members of the problem document.
        self.more = more


def forbidden(detail: str) -> Refusal:
    return Refusal(403, "FORBIDDEN", detail)


def refusal_of(error: Exception) -> Refusal | None:
    """Returns the response for an error, or None if the error is the server's own fault."""
    match error:
        case Refusal():
            return error
        case RequestValidationError():
            told = (f"{'.'.join(map(str, fault['loc']))[:200]}: {fault['msg']}" for fault in error.errors()[:10])
            return Refusal(422, "INVALID_REQUEST", f"{'; '.join(told)}.")
        case HTTPException(status_code=status):
            return Refusal(status, _OF_STATUS.get(status, "BAD_REQUEST"), f"{error.detail}.", error.headers)
        case ClientDisconnect():
            return Refusal(400, "BAD_REQUEST", "The connection closed before the body had arrived.")
        case TurnConflict():
            calls = [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in error.calls]
            return Refusal(409, "TURN_CONFLICT", str(error), calls=calls, results=[r.to_dict() for r in error.results])
        case ConfigurationError():
            log.error("%s", error)
            return Refusal(
                503,
                "UNAVAILABLE",
                "The server's settings do not fit the fleet's; its log says how.",
                {"Retry-After": "5"},
            )
        case FleetUnavailable() | LedgerUnavailable():
            log.warning("%s", error)  # it names servers, which is for operators and not for callers
            cause = "No worker answered" if isinstance(error, FleetUnavailable) else "The ledger is out of reach"
            detail = f"{cause}. The request may still be carried out; sending it again unchanged is safe."
            return Refusal(503, "UNAVAILABLE", detail, {"Retry-After": "5"})
    return next((Refusal(*told, str(error)) for kind, told in _OF_ERROR.items() if isinstance(error, kind)), None)
