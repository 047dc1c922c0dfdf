"""What a model really wrote, and how it ended, from a LangChain message.

LangChain completes half a streamed JSON and then drops the text, so `{"amount": 12` becomes a
valid call, though the amount may have been 1200.
"""

import re
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk, ToolCallChunk
from langchain_core.outputs import LLMResult

from toolfleet_contracts import Call
from toolfleet_contracts.formats.base import CLEAN, NATIVE_CUTS, NO_FINISH
from toolfleet_contracts.formats.lost_calls import MID_JSON, stops_mid_json

_RAW_ARGUMENTS_KEY = "toolfleet_arguments"
_REASONS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
#: LangChain joins the chunks' metadata, so a reason that came twice is there twice.
_CLEAN = re.compile(f"({'|'.join([*sorted(CLEAN), 'tool_call', 'completed', 'complete'])})+", re.IGNORECASE)
_NATIVE_CUT = re.compile(f"({'|'.join(sorted(NATIVE_CUTS))})+", re.IGNORECASE)


class ExactArguments(BaseCallbackHandler):
    """A model's callback that keeps the text of streamed arguments in the message, for the fleet to judge."""

    run_inline = True

    def __init__(self) -> None:
        self._chunks: dict[UUID, list[ToolCallChunk]] = {}

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **kwargs: Any) -> None:
        if pieces := getattr(getattr(chunk, "message", None), "tool_call_chunks", None):
            self._chunks.setdefault(run_id, []).extend(pieces)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._chunks.pop(run_id, None)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        if pieces := self._chunks.pop(run_id, None):
            whole = AIMessageChunk(content="") + [AIMessageChunk(content="", tool_call_chunks=[p]) for p in pieces]
            texts = [{"id": call["id"], "arguments": call["args"]} for call in whole.tool_call_chunks]
            for generation in response.generations[0]:
                if message := getattr(generation, "message", None):
                    message.response_metadata[_RAW_ARGUMENTS_KEY] = texts


def call_of(message: AIMessage, given: Mapping[str, Any]) -> Call:
    """With the model's own text, if that was kept and nobody has edited the call since."""
    texts = (text for text in _raw_arguments(message, given["id"]) if _parse_like_langchain(text) == given["args"])
    return Call(given["name"], next(texts, given["args"]), given["id"])


def cut_off(message: AIMessage) -> str | None:
    metadata = message.response_metadata
    if _NATIVE_CUT.fullmatch(native := str(metadata.get("native_finish_reason"))):
        return native
    # LangChain lists the calls that it could not parse apart, so any of those may have been the last.
    last = [call_of(message, given).arguments for given in message.tool_calls[-1:]]
    cut = MID_JSON if any(map(stops_mid_json, [*last, *(c["args"] for c in message.invalid_tool_calls)])) else None
    reasons = [str(metadata[name]) for name in _REASONS if metadata.get(name)]
    if not reasons:  # a provider's message says how it ended; one that code made need not
        return NO_FINISH if metadata.get("model_provider") else cut
    return next((reason for reason in reasons if not _CLEAN.fullmatch(reason)), cut)


def _raw_arguments(message: AIMessage, call_id: str | None) -> list[str]:
    """From `ExactArguments`, and from the places where some providers' packages leave it."""
    places = [
        *message.response_metadata.get(_RAW_ARGUMENTS_KEY, ()),
        *(item | (item.get("function") or {}) for item in message.additional_kwargs.get("tool_calls") or ()),
        *(block for block in message.content if isinstance(block, dict)),
    ]
    own = (place for place in places if (place.get("call_id") or place.get("id")) == call_id)
    return [text for place in own if isinstance(text := place.get("partial_json") or place.get("arguments"), str)]


def _parse_like_langchain(text: str) -> object:
    chunk = AIMessageChunk(content="", tool_call_chunks=[{"name": "", "args": text, "id": None, "index": 0}])
    return chunk.tool_calls[0]["args"] if chunk.tool_calls else None
