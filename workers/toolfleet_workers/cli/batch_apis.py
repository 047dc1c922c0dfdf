"""Converts the output lines of OpenAI's and Anthropic's Batch APIs to turns."""

from typing import Any


def as_turn(line: dict[str, Any]) -> dict[str, Any]:
    """Convert one line to a turn. Raises `ValueError`, with the provider's reason, if the request has no response.

    A `custom_id` is unique only within its batch, so the turn is named by the provider's own id.
    """
    try:
        body, turn = _anthropic(line) if "result" in line else _openai(line)
    except (KeyError, TypeError, AttributeError):
        if line.keys() & {"body", "params"}:
            raise ValueError("a request to a Batch API; run the batch's output file, not its input") from None
        raise ValueError("has a `custom_id`, but is not a line of OpenAI's or Anthropic's batch output") from None
    if not turn:
        raise ValueError("the response has no id to name its turn by")
    return {"conversation": line["custom_id"], "turn": turn, "response": body}


def _openai(line: dict[str, Any]) -> tuple[Any, Any]:
    if line.get("error"):
        raise _failed("failed", line["error"])
    response = line["response"]
    if response["status_code"] not in (200, "200"):
        body = response.get("body")
        raise _failed(f"failed with status {response['status_code']}", isinstance(body, dict) and body.get("error"))
    return response["body"], response["body"].get("id") or line.get("id")


def _anthropic(line: dict[str, Any]) -> tuple[Any, Any]:
    result = line["result"]
    if result["type"] != "succeeded":
        error = result.get("error") or {}
        raise _failed(f"ended as {result['type']}", error.get("error") or error)
    return result["message"], result["message"].get("id")


def _failed(how: str, error: Any) -> ValueError:
    if isinstance(error, dict):
        error = ": ".join(str(part) for part in (error.get("code") or error.get("type"), error.get("message")) if part)
    return ValueError(
        f"the request {how} at the provider, so there is nothing to run{f' ({error})' if error else ''}"[:500]
    )
