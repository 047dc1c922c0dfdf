"""Provider formats: one module each, recognised by the shape of a response or of a stream's events."""

import json
from collections.abc import AsyncIterable, Collection, Iterable
from typing import Any

from toolfleet_contracts.calls import Call
from toolfleet_contracts.errors import FleetError, InvalidRequest, UnrecognisedResponse
from toolfleet_contracts.formats.anthropic import Anthropic
from toolfleet_contracts.formats.base import Format, Malformed, Proposal
from toolfleet_contracts.formats.bedrock import Bedrock
from toolfleet_contracts.formats.gemini import Gemini
from toolfleet_contracts.formats.lost_calls import lost_call
from toolfleet_contracts.formats.objects import plain
from toolfleet_contracts.formats.ollama import Ollama
from toolfleet_contracts.formats.openai_chat import OpenAIChat
from toolfleet_contracts.formats.openai_responses import OpenAIResponses
from toolfleet_contracts.formats.repeats import without_repeats
from toolfleet_contracts.formats.unsupported import unsupported
from toolfleet_contracts.formats.vercel_ai import VercelAI

__all__ = ["Format", "Proposal", "named", "names", "quoted", "read"]

_ALL: tuple[Format, ...] = (OpenAIChat(), OpenAIResponses(), Anthropic(), Gemini(), Bedrock(), Ollama(), VercelAI())
FORMATS = {format.name: format for format in _ALL}
_ALIASES = {"openai": "openai-chat", "mistral": "openai-chat", "ai-sdk": "vercel-ai", "vercel": "vercel-ai"}


def names() -> str:
    return ", ".join(FORMATS)


def named(name: str) -> Format:
    if not (format := FORMATS.get(_ALIASES.get(name, name))):
        raise InvalidRequest(f"There is no format {name!r}. The formats are: {names()}.")
    return format


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def read(response: Any, *, choice: int | None = None, hand_back: Collection[str] = ()) -> Proposal:
    """The calls in an SDK's response object, its dict, the list of a stream's events, or a list of `Call`.

    A client takes the result in place of the response.

    choice: the index of the choice or candidate to run, if the response has several.
    hand_back: the names of tools that the application runs itself.
    """
    if isinstance(response, list | tuple) and all(isinstance(item, Call) for item in response):
        response = Proposal(None, list(response))
    if isinstance(response, Proposal):
        if hand_back:
            raise InvalidRequest("hand_back applies to a provider's response; leave your own calls out of a list.")
        return response
    proposal = _read(response, choice)
    _hand_back(proposal, {hand_back} if isinstance(hand_back, str) else hand_back)
    return proposal


def _hand_back(proposal: Proposal, own: Collection[str]) -> None:
    if proposal.literal:
        _hand_back(proposal.literal, own)
    if own:
        proposal.handed_back += [dict(call.echo) for call in proposal.calls if call.name in own]
        proposal.calls = [call for call in proposal.calls if call.name not in own]
    if proposal.cut_off:
        proposal.handed_back = [item | {"status": "incomplete"} for item in proposal.handed_back]


def _read(response: Any, choice: int | None) -> Proposal:
    streamed = isinstance(response, list | tuple)
    value: Any = [plain(event) for event in response] if streamed else plain(response)
    format = _format_of_stream(value) if streamed else _format_of_response(value)
    if format is None:
        raise UnrecognisedResponse(
            f"{_known_format(value) or _diagnosis(value)} Accepted: a whole response (the SDK's object or its dict) "
            f"or the list of a stream's events, in one of {names()}; or a list of Call."
        )
    try:
        proposal = format.read_stream(value, choice) if streamed else format.read(value, choice)
        proposal = without_repeats(proposal, format.call_fields, streamed)
        proposal.cut_off = proposal.cut_off or lost_call(proposal)
        return proposal
    except FleetError:
        raise
    except Malformed as error:
        fault = str(error)
    except KeyError as error:
        fault = f"{error} is missing"
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
        fault = "a field has the wrong type"  # the exception's own text may quote an argument
    kind = "stream" if streamed else "response"
    raise UnrecognisedResponse(_known_format(value) or f"This {format.name} {kind} is malformed: {fault}.")


def _format_of_response(response: Any) -> Format | None:
    if not isinstance(response, dict):
        return None
    return next((format for format in _ALL if format.recognises(response)), None)


def _format_of_stream(events: list[Any]) -> Format | None:
    if not all(isinstance(event, dict) for event in events):
        return None
    return next((format for event in events for format in _ALL if format.recognises_event(event)), None)


def _known_format(value: Any) -> str | None:
    items = value if isinstance(value, list) else [value]
    return next(filter(None, (unsupported(item) for item in items if isinstance(item, dict))), None)


def _diagnosis(value: Any) -> str:
    """A guess at what the caller passed in place of a response, for the error message."""
    first = value[0] if isinstance(value, list) else value
    if isinstance(first, str | bytes):
        return "This is text; parse its JSON first."
    if isinstance(first, dict):
        if first.get("error"):
            return "This is a provider's error, not a model's response."
        if first.keys() & {"role", "tool_calls", "message", "function", "call_id", "input"}:
            return "This is only part of a response, and does not say whether the model finished."
        if "stream" in first:
            return 'This holds a stream; pass list(response["stream"]).'
        if any(format.recognises_event(first) for format in _ALL):
            return "This is one event of a stream; collect them all in a list."
    elif isinstance(value, Iterable | AsyncIterable) and not isinstance(value, list):
        return "This may be a stream that is still open; collect its events in a list."
    return f"This {type(value).__name__} is not a model's response."
