"""What an upstream's answer proves about a call. `docs/openapi.md` has this as a table."""

import math
from typing import Any

from toolfleet_contracts import NextStep
from toolfleet_workers.tools.signals import Deferred, Retry, ToolError, retry_after
from toolfleet_workers.upstream.answers import Answer, Unread
from toolfleet_workers.upstream.exchange import Exchange, NoAnswer, UpstreamError

#: The statuses by which a server refuses a request before it acts. Any other may come after the work: gateways send
#: 408 and 499 when they tire of waiting, frameworks 406 when they cannot write the result, and services 424 when a
#: later step has failed.
_REFUSALS = {
    **dict.fromkeys((400, 404, 412, 413, 414, 416, 422, 428, 431), NextStep.FIX_ARGUMENTS),
    **dict.fromkeys((401, 402, 403, 409, 451), NextStep.ASK_USER),
    **dict.fromkeys((301, 308, 405, 407, 410, 411, 415, 417, 426), NextStep.DO_NOT_RETRY),
    423: NextStep.RETRY_LATER,
}
_TIMEOUTS = (408, 499)
#: The server has not looked at the request, and wants it again.
_SEND_AGAIN = (421, 425)
#: Where both are given, `Location` is the resource, which may exist long before the work has ended.
_JOB_HEADERS = ("operation-location", "location")


class ServerError(UpstreamError):
    """The upstream answered with a 5xx status."""


class UnclearAnswer(UpstreamError):
    """The upstream's status proves neither that the request took effect nor that it did not."""


def outcome(exchange: Exchange, answer: Answer) -> Any:
    """Returns the call's output, or raises what its handler should."""
    status, ctx = answer.status, exchange.ctx
    ctx.request_id = answer.request_id or ctx.request_id
    if status == 202:
        return _accepted(exchange, answer)
    if answer.response.is_success:
        return whole_output(answer, exchange.changes)
    if status in exchange.successes or (status == 304 and not exchange.changes):
        return answer.summary()
    if is_throttled(answer):
        raise Retry(after=asked_wait(answer))
    if status in _SEND_AGAIN:
        raise Retry
    if status >= 500:
        raise ServerError(f"The upstream answered {status}.")
    if status == 409 and exchange.changes and exchange.has_key:
        # This is how an upstream says that a request with the same key is still running. Its result is asked for again.
        if b"idempoten" in answer.body.lower():
            raise UnclearAnswer("The upstream has another request with this idempotency key.")
        if ctx.attempt > 1:
            raise Retry  # the fleet knows whether an earlier attempt is in doubt, and then never reports a failure
    if status in _TIMEOUTS or (exchange.changes and status not in _REFUSALS):
        raise UnclearAnswer(f"The upstream answered {status}.")
    reason = f"{status}, a redirect that is not followed." if answer.response.is_redirect else answer.reason()
    raise ToolError(f"HTTP_{status}", f"The upstream answered {reason}", _REFUSALS.get(status, NextStep.DO_NOT_RETRY))


def whole_output(answer: Answer, changes: bool) -> Any:
    """A write has had its effect even if its response is lost. A read is only its response."""
    if changes or not answer.unread:
        return answer.output()
    if answer.unread is Unread.BROKEN:
        raise NoAnswer("The response did not arrive whole.")
    if answer.unread is Unread.TOO_LARGE:
        raise ToolError("RESPONSE_TOO_LARGE", "The response is too large. Ask for less.", NextStep.FIX_ARGUMENTS)
    raise ToolError("RESPONSE_UNREADABLE", f"The response is left out: {answer.unread}.")


def is_throttled(answer: Answer) -> bool:
    """Some APIs enforce their rate with a 403 that names a wait."""
    return answer.status == 429 or (answer.status == 403 and _named_wait(answer) is not None)


def asked_wait(answer: Answer) -> float | None:
    seconds = retry_after(_named_wait(answer), default=math.nan)
    return None if math.isnan(seconds) else seconds


def _named_wait(answer: Answer) -> str | None:
    headers = answer.response.headers
    is_used_up = answer.status in (403, 429) and headers.get("x-ratelimit-remaining") == "0"
    wait: str | None = headers.get("retry-after", headers.get("x-ratelimit-reset") if is_used_up else None)
    return wait


def job_url(exchange: Exchange, answer: Answer) -> str | None:
    """Where to ask how accepted work goes, if that is on the request's origin."""
    urls = (exchange.location(answer.response, header) for header in _JOB_HEADERS)
    return next((str(url.copy_with(userinfo=b"")) for url in urls if url), None)


def _accepted(exchange: Exchange, answer: Answer) -> Any:
    if url := job_url(exchange, answer):
        raise Deferred({"url": url, "changes": exchange.changes}, poll_after=asked_wait(answer))
    if not any(header in answer.response.headers for header in _JOB_HEADERS):
        return whole_output(answer, exchange.changes)
    note = "The upstream has accepted this. It reports the end on another host, so that is not known."
    return answer.summary(note=note, body=answer.content())
