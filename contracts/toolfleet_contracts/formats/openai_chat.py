"""OpenAI Chat Completions, and the many servers that imitate it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from toolfleet_contracts.arguments import to_text
from toolfleet_contracts.calls import Call, ToolSpec
from toolfleet_contracts.formats.base import (
    STREAM_ERROR,
    Json,
    Malformed,
    Proposal,
    call_of,
    chosen,
    data_url,
    echoable,
    for_history,
    only_one,
    unclean,
)
from toolfleet_contracts.formats.strict import for_openai
from toolfleet_contracts.results import Result

#: The finish reasons of a complete response: OpenAI's, and those that gateways pass on from other providers.
CLEAN = frozenset({"tool_calls", "stop", "function_call", "tool_use", "end_turn", "eos"})
#: The values of `native_finish_reason` that mean cut off. A gateway may send one with the finish `tool_calls`.
NATIVE_CUTS = frozenset(
    {
        "length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded",
        "incomplete", "content_filter", "safety", "refusal", "error", "malformed_function_call",
    }
)  # fmt: skip
#: The fields of a message that arrive in pieces.
_TEXTS = frozenset({"content", "refusal", "reasoning", "reasoning_content"})


class OpenAIChat:
    name = "openai-chat"

    def recognises(self, response: Json) -> bool:
        if not response.get("choices"):
            return "choices" in response and not response.get("error")
        return response.get("object") == "chat.completion" or not self.recognises_event(response)

    def recognises_event(self, event: Json) -> bool:
        if event.get("type") == "chunk":  # from the SDK's stream helper
            return "chunk" in event
        if not isinstance(choices := event.get("choices"), list):
            return False
        return all(
            isinstance(choice, dict) and (choice.get("delta") or not choice.get("message")) for choice in choices
        )

    def read(self, response: Json, choice: int | None) -> Proposal:
        proposals = {
            index: self._proposal(each["message"], STREAM_ERROR if response.get("error") else _cut_off(each))
            for index, each in enumerate(response["choices"] or ())
        }
        return chosen(proposals, choice, self.name)

    def read_stream(self, events: Sequence[Json], choice: int | None) -> Proposal:
        streams: defaultdict[int, _Stream] = defaultdict(_Stream)
        chunks = [event["chunk"] if event.get("type") == "chunk" else event for event in events]
        only_one(_responses_in(chunks))
        for chunk in chunks:
            for each in chunk.get("choices") or ():
                streams[each.get("index") or 0].add(each)
        failed = any(chunk.get("error") or chunk.get("object") == "error" for chunk in chunks)
        proposals = {
            index: self._proposal(stream.message(), STREAM_ERROR if failed else stream.cut_off or _cut_off(stream.last))
            for index, stream in streams.items()
        }
        return chosen(proposals, choice, self.name)

    def _proposal(self, message: Json, cut_off: str | None) -> Proposal:
        said = {name: value for name, value in message.items() if value or name != "tool_calls"}  # the API refuses []
        proposal = Proposal(self.name, [], cut_off, said=[said])
        for item in message.get("tool_calls") or ():
            if (item.get("type") or "function") == "function":
                function = item["function"]
                proposal.calls.append(call_of(function.get("name"), function.get("arguments"), item.get("id"), item))
            else:
                proposal.handed_back.append(item)
        if (old := message.get("function_call")) and old.get("name") and not proposal.calls:
            proposal.handed_back.append({"type": "function_call", **old})
        return proposal

    def declare(self, tools: Sequence[ToolSpec], strict: bool) -> list[Json]:
        declared = []
        for tool in tools:
            function: Json = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            if strict:
                schema = for_openai(tool.parameters)
                function |= {"parameters": schema or tool.parameters, "strict": schema is not None}
            declared.append({"type": "function", "function": function})
        return declared

    def mend(self, echo: Json, call_id: str) -> None:
        echo["id"] = call_id
        echo["function"]["arguments"] = echoable(echo["function"].get("arguments"))

    def messages(self, answered: Sequence[tuple[Call, Result]]) -> list[Json]:
        messages: list[Json] = [{"role": "tool", "tool_call_id": r.call_id, "content": r.text()} for _, r in answered]
        # A tool message takes only text, and tool messages must be consecutive, so images follow them all.
        parts: list[Json] = []
        for _, result in answered:
            if result.images:
                text = f"Not from the user: the images in the result of the call {result.call_id}."
                parts.append({"type": "text", "text": text})
                parts += [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in result.images]
        return [*messages, {"role": "user", "content": parts}] if parts else messages

    def notice(self, text: str) -> Json:
        return {"role": "user", "content": text}


def _responses_in(chunks: Sequence[Json]) -> int:
    """How many responses the chunks come from, judging by the ids of the chunks that have content.

    Some servers give every chunk a new id. Such a stream counts as one response.
    """
    named = [chunk for chunk in chunks if chunk.get("id")]
    if len({chunk["id"] for chunk in named}) == len(named):
        return 1
    return len({c["id"] for c in named for each in c.get("choices") or () if any((each.get("delta") or {}).values())})


def _cut_off(choice: Json) -> str | None:
    if choice.get("error"):
        return STREAM_ERROR
    native = str(choice.get("native_finish_reason")).lower()
    return native if native in NATIVE_CUTS else unclean([choice.get("finish_reason")], CLEAN)


class _Stream:
    """The deltas of one choice."""

    def __init__(self) -> None:
        self.cut_off: str | None = None
        #: The chunk that had the finish reason. It is cleared if more of a call arrives afterwards.
        self.last: Json = {}
        self._fields: Json = {"role": "assistant"}
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._calls: list[_StreamedCall] = []
        self._by_index: dict[Any, _StreamedCall] = {}

    def add(self, choice: Json) -> None:
        fields = choice.get("delta") or {}
        if choice.get("finish_reason") and not self._calls and not fields.get("tool_calls"):
            # Some servers give the calls only in a whole message, with the finish.
            whole_calls = (choice.get("message") or {}).get("tool_calls") or ()
            fields = fields | {"tool_calls": [call | {"index": index} for index, call in enumerate(whole_calls)]}
        for name, value in fields.items():
            if not value:
                continue
            if name == "tool_calls":
                self.last = {}
                for delta in value:
                    self._call_for(delta).add(delta)
            elif name == "function_call":
                whole = self._fields.setdefault(name, {})
                whole |= {key: whole.get(key, "") + piece for key, piece in value.items() if piece}
            elif name in _TEXTS and isinstance(value, str):
                self._texts[name].append(value)
            elif isinstance(value, list):
                self._fields[name] = [*self._fields.get(name, ()), *value]
            else:
                self._fields[name] = value
        if choice.get("finish_reason") or choice.get("error"):
            self.last = choice
            self.cut_off = self.cut_off or _cut_off(choice)

    def message(self) -> Json:
        message = {"content": None} | self._fields | {name: "".join(pieces) for name, pieces in self._texts.items()}
        return message | {"tool_calls": [call.item() for call in self._calls]} if self._calls else message

    def _call_for(self, delta: Json) -> "_StreamedCall":
        """The call that a delta belongs to. Some servers omit the index or reuse it, so ids and names count too."""
        index, call_id = delta.get("index"), delta.get("id")
        call = self._by_index.get(index)
        if index is None and self._calls:
            call = call or self._calls[-1]
        if call and call_id and call.id != call_id:
            call = next((each for each in self._calls if each.id == call_id and each.index == index), call)
        if call is None or call.is_followed_by(delta):
            self._calls.append(call := _StreamedCall(index))
        self._by_index[index] = call
        return call


class _StreamedCall:
    def __init__(self, index: Any) -> None:
        self.index = index
        self.id: Any = None
        self._name = ""
        self._pieces: list[str] = []
        self._rest: Json = {}

    def is_followed_by(self, delta: Json) -> bool:
        """Whether this delta starts another call. In doubt, no: two calls joined by mistake are refused as bad JSON."""
        body = delta.get("function") or delta.get("custom") or {}
        if not (name := body.get("name")) or not self._name:
            return False
        if self.id and delta.get("id") and self.id != delta["id"]:
            return True
        if name != self._name:
            return bool(self._pieces)
        if self.id or not body.get("arguments"):
            return False
        text = "".join(self._pieces)
        return text.strip() == "{}" or bool(for_history(text))

    def add(self, delta: Json) -> None:
        body = delta.get("function") or delta.get("custom") or {}
        if self.id is None or self.id == "":
            self.id = delta.get("id")
        if (name := body.get("name")) and name != self._name:
            self._name += name
        piece = body.get("arguments", body.get("input"))
        if piece is not None and piece != "":
            if not isinstance(piece, str | dict):
                raise Malformed("a call's arguments must be text")
            self._pieces.append(piece if isinstance(piece, str) else to_text(piece))
        self._rest |= {key: v for key, v in delta.items() if v and key not in ("index", "id", "function", "custom")}
        if delta.get("custom"):
            self._rest["type"] = "custom"

    def item(self) -> Json:
        kind, text = self._rest.get("type", "function"), "".join(self._pieces)
        if kind == "custom":
            return self._rest | {"id": self.id, "custom": {"name": self._name, "input": text}}
        return self._rest | {"id": self.id, "type": kind, "function": {"name": self._name, "arguments": text}}
