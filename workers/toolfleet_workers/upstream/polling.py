"""What the answer to a poll proves about work that an upstream has accepted with a 202.

A poll that fails says nothing about the work, so it never makes a write `failed`.
"""

import re
from collections.abc import Mapping
from typing import Any

from toolfleet_contracts import NextStep
from toolfleet_workers.tools.signals import Deferred, Retry, ToolError
from toolfleet_workers.upstream.answers import Answer, Unread
from toolfleet_workers.upstream.exchange import Exchange
from toolfleet_workers.upstream.outcomes import asked_wait, is_throttled, job_url, whole_output

#: A job may be missing for a moment after it was accepted, and a token may be about to be renewed.
_MOST_REFUSALS = 8
#: Many APIs answer every poll with 200, and say in the body how the work goes.
_RUNNING = re.compile(
    r"accepted|(not)?started|(en)?queued|scheduled|submitted|pending|waiting|starting|running|(in)?progress|processing"
    r"|working|creating|updating|deleting|provisioning|cancell?ing"
)
_FAILED = re.compile(r"fail(ed|ure)?|error(ed)?|cancell?ed|aborted|rejected|declined|denied|expired|timedout")
_ENVELOPES = ("data", "attributes", "status", "job", "task", "operation")
_DEEPEST_STATE = 2


def polled(exchange: Exchange, answer: Answer, job: Mapping[str, Any]) -> Any:
    """Returns or raises what the `poll` hook should."""
    status, changes, wait = answer.status, job["changes"], asked_wait(answer)
    if is_throttled(answer):
        raise Retry(after=wait)
    if status >= 500 or status == 408 or answer.unread is Unread.BROKEN:
        raise Deferred(poll_after=wait)
    if answer.response.is_redirect:
        return _ended_unseen(changes, "POLL_REDIRECTED", f"{status}, a redirect that is not followed.")
    if not answer.response.is_success:
        if (refusals := job.get("refusals", 0) + 1) < _MOST_REFUSALS:
            raise Deferred({**job, "refusals": refusals}, poll_after=wait)
        return _ended_unseen(changes, "POLL_REFUSED", answer.reason())
    state = _state(answer.content())
    if status == 202 or _RUNNING.fullmatch(state):
        url = (status == 202 and job_url(exchange, answer)) or job["url"]
        raise Deferred({"url": url, "changes": changes}, poll_after=wait)
    if _FAILED.fullmatch(state):
        return _ended_unseen(changes, "JOB_FAILED", answer.reason())
    if answer.unread and changes:  # the body may have said that the work failed
        return unknown("POLL_UNREADABLE")
    return whole_output(answer, changes)


def unknown(cause: str) -> object:
    from toolfleet_workers.execution.deferred import Unknown  # which an isolated handler should not have to import

    return Unknown(cause)


def _ended_unseen(changes: bool, cause: str, reason: str) -> object:
    """Work that has not succeeded may have got halfway."""
    if changes:
        return unknown(cause)
    raise ToolError(cause, f"The upstream accepted the request, and then answered {reason}", NextStep.ASK_USER)


def _state(content: object, depth: int = 0) -> str:
    """The job's own state, and failing that the one in an envelope such as `{"data": {...}}`."""
    if not isinstance(content, dict) or depth > _DEEPEST_STATE:
        return ""
    if isinstance(done := content.get("done"), bool):
        return "running" if not done else "failed" if content.get("error") else "done"
    fields = {name.lower(): value for name, value in content.items()}
    word = next((fields[name] for name in ("status", "state", "phase") if isinstance(fields.get(name), str)), "")
    if (state := re.sub(r"[^a-z]", "", word.lower())) not in ("", "ok"):  # "ok" is about the poll
        return state
    inner = (value for name, value in fields.items() if len(fields) == 1 or name in _ENVELOPES)
    return next(filter(None, (_state(each, depth + 1) for each in inner)), "")
