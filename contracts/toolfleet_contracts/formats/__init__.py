"""Provider formats: one module each, recognised by the shape of a response."""

import json
from typing import Any

from pydantic import BaseModel

from toolfleet_contracts.calls import Call
from toolfleet_contracts.errors import InvalidRequest, UnrecognisedResponse
from toolfleet_contracts.formats.anthropic import Anthropic
from toolfleet_contracts.formats.base import Format, Proposal
from toolfleet_contracts.formats.openai_chat import OpenAIChat

__all__ = ["Format", "Proposal", "named", "names", "quoted", "read"]

FORMATS: dict[str, Format] = {format.name: format for format in (OpenAIChat(), Anthropic())}


def names() -> str:
    return ", ".join(FORMATS)


def named(name: str) -> Format:
    if name not in FORMATS:
        raise InvalidRequest(f"There is no format {name!r}. The formats are: {names()}.")
    return FORMATS[name]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def read(response: Any) -> Proposal:
    """The calls in an SDK's response object, its dict, or a list of `Call`."""
    if isinstance(response, Proposal):
        return response
    if isinstance(response, list | tuple) and all(isinstance(item, Call) for item in response):
        return Proposal(None, list(response))
    if isinstance(response, BaseModel):
        response = response.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False)
    for format in FORMATS.values():
        if format.recognises(response):
            try:
                return format.read(response)
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise UnrecognisedResponse(f"This {format.name} response is malformed: {error!r}.") from None
    raise UnrecognisedResponse(f"Expected a list of Call, or a whole response in one of: {names()}.")
