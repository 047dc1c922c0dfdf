"""The SDKs' own types, as judges of what the fleet sends and as makers of what it reads."""

import functools
import warnings
from collections.abc import Iterator

import anthropic.types
import openai.types.chat
import openai.types.responses
from anthropic._models import construct_type as construct_anthropic
from botocore.loaders import Loader
from botocore.model import ServiceModel
from botocore.validate import validate_parameters
from google.genai import types as genai
from openai._models import construct_type as construct_openai
from pydantic import TypeAdapter

FORMATS = ["openai-chat", "openai-responses", "anthropic", "gemini", "bedrock"]
#: With the formats whose SDKs are not among the test tools.
ALL_FORMATS = [*FORMATS, "ollama", "vercel-ai"]

_MESSAGES = {
    "openai-chat": openai.types.chat.ChatCompletionMessageParam,
    "openai-responses": openai.types.responses.ResponseInputItemParam,
    "anthropic": anthropic.types.MessageParam,
    "gemini": genai.Content,
}
_TOOLS = {
    "openai-chat": openai.types.chat.ChatCompletionFunctionToolParam,
    "openai-responses": openai.types.responses.FunctionToolParam,
    "anthropic": anthropic.types.ToolParam,
    "gemini": genai.Tool,
}
_adapter = functools.cache(TypeAdapter)


@functools.cache
def _converse():
    """From botocore's data files: a client would look for credentials."""
    model = ServiceModel(Loader().load_service_model("bedrock-runtime", "service-2"))
    return model.operation_model("Converse").input_shape


def _drained(value):
    """pydantic checks an `Iterable` only as it is read."""
    if isinstance(value, dict):
        return {name: _drained(item) for name, item in value.items()}
    return [_drained(item) for item in value] if isinstance(value, list | Iterator) else value


def _check(kinds, format, values):
    for value in values:
        checked = _drained(_adapter(kinds[format]).validate_python(value))
        assert format == "gemini" or checked == value  # a TypedDict drops what it does not know


def check_messages(format, messages):
    if format == "bedrock":
        validate_parameters({"modelId": "m", "messages": messages}, _converse())
    else:
        _check(_MESSAGES, format, messages)


def check_tools(format, tools):
    if format == "bedrock":
        validate_parameters({"modelId": "m", "toolConfig": {"tools": tools}}, _converse())
    else:
        _check(_TOOLS, format, tools)


def as_objects(format, response):
    """What the SDK makes of this body, or of these events. boto3 makes dicts."""
    streamed = isinstance(response, list)

    def make(value):
        match format:
            case "openai-chat":
                kind = openai.types.chat.ChatCompletionChunk if streamed else openai.types.chat.ChatCompletion
                return construct_openai(type_=kind, value=value)
            case "openai-responses":
                kind = openai.types.responses.ResponseStreamEvent if streamed else openai.types.responses.Response
                return construct_openai(type_=kind, value=value)
            case "anthropic" if value["type"] != "ping":
                kind = anthropic.types.RawMessageStreamEvent if streamed else anthropic.types.Message
                return construct_anthropic(type_=kind, value=value)
            case "gemini":
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".* is not a valid ")  # enum values newer than the SDK
                    return genai.GenerateContentResponse._from_response(response=value, kwargs={})
        return value

    return [make(event) for event in response] if streamed else make(response)
