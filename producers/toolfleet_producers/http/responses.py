"""Reading what the server, or a proxy in front of it, has answered."""

import contextlib
import email.utils
import math
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

import httpx
import orjson

from toolfleet_contracts import ConfigurationError, FleetError, InvalidRequest, NotAllowed, TurnTooLarge
from toolfleet_contracts.http_messages import MEDIA_TYPE, Frame

_MAX_PROBLEM_BYTES = 16 * 1024
_LONGEST_RETRY_AFTER = 86400.0
_ERROR_OF_STATUS: dict[int, type[FleetError]] = {403: NotAllowed, 413: TurnTooLarge, 422: InvalidRequest}


class Setback(NamedTuple):
    """Why a post brought no replies."""

    cause: str
    #: What to raise. Without it, the post is made again.
    error: type[FleetError] | None = None
    retry_after: float | None = None
    is_rate: bool = False


def has_frames(response: httpx.Response) -> bool:
    return response.status_code == 200 and response.headers.get("content-type", "").startswith(MEDIA_TYPE)


async def frames(response: httpx.Response) -> AsyncIterator[Frame]:
    """It splits lines itself, since httpx also splits at U+2028, which JSON does not escape."""
    unfinished: list[bytes] = []
    async for chunk in response.aiter_bytes():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, unfinished = b"".join([*unfinished, end]), []
            if line.startswith(b"data:"):
                yield Frame.model_validate_json(line[5:])
        unfinished.append(rest)


async def setback_of(response: httpx.Response, has_worked: bool) -> Setback:
    """has_worked: this address has answered before. Then a proxy's odd answer means an outage, not a wrong address."""
    status, detail = response.status_code, await _detail_of(response)
    cause = f"it answered {status}{f': {detail}' if detail else '.'}"
    if status in (408, 425, 429) or status >= 500:
        return Setback(cause, None, _seconds(response.headers.get("retry-after", "")), status == 429)
    if status == 413 or (detail and status not in (404, 405)):
        return Setback(cause, _ERROR_OF_STATUS.get(status, ConfigurationError))
    if response.is_redirect:
        cause = f"it answered {status}, and a token is never sent on to another address. Give the final URL."
    else:
        cause += " Is this the address of `toolfleet serve`, in a version as new as this client?"
    return Setback(cause, None if has_worked else ConfigurationError)


def setback_of_error(error: Exception, has_worked: bool) -> Setback:
    """The error's own text is not shown, since it may quote a header."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        cause = "its certificate is not trusted, or is for another host. For a private authority, set SSL_CERT_FILE."
        return Setback(cause, None if has_worked else ConfigurationError)
    return Setback(f"the connection failed ({type(error).__name__}).")


async def _detail_of(response: httpx.Response) -> str:
    """The explanation in one of toolfleet's problem documents. It is empty for any other body."""
    if not response.headers.get("content-type", "").startswith("application/problem+json"):
        return ""
    body = b""
    async for chunk in response.aiter_bytes():
        if len(body := body + chunk) > _MAX_PROBLEM_BYTES:
            return ""
    with contextlib.suppress(ValueError):
        match orjson.loads(body):
            case {"code": str(), "detail": str(detail)}:
                return detail
    return ""


def _seconds(retry_after: str) -> float | None:
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return min(seconds, _LONGEST_RETRY_AFTER) if math.isfinite(seconds) and seconds > 0 else None
