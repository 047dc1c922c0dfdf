"""OpenAI Chat Completions, and the many servers that imitate it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from toolfleet_contracts.arguments import to_text
from toolfleet_contracts.calls import Call, ToolSpec
from toolfleet_contracts.formats.base import (
    CALLS_FOLLOW,
    CLEAN,
    NATIVE_CUTS,
    NO_CALL,
    STREAM_ERROR,
    CallFields,
    Json,
    Malformed,
    Proposal,
    call_of,
    chosen,
    data_url,
    for_history,
    only_one,
    unclean,
)
from toolfleet_contracts.formats.declarations import portable
from toolfleet_contracts.formats.images import ImageLimits
from toolfleet_contracts.formats.pieces import joined
from toolfleet_contracts.formats.repeats import real_id
from toolfleet_contracts.formats.strict import for_openai
from toolfleet_contracts.results import Result

#: The API refuses a message that has none of these, unless its content is an empty string.
_SUBSTANCE = ("content", "tool_calls", "function_call", "refusal", "audio")


class OpenAIChat:
    name = "openai-chat"
    # Any id goes back as it came: gateways carry signatures in ids, and Kimi the tool's name.
    call_fields = CallFields("id", "name", "arguments", inside="function", as_text=True, constants={"type": "function"})
    image_limits = ImageLimits()

    def recognises(self, response: Json) -> bool:
        if not response.get("choices"):
            return "choices" in response and not response.get("error")
        return response.get("object") == "chat.completion" or not self.recognises_event(response)

    def recognises_event(self, event: Json) -> bool:
        if not isinstance(choices := _chunk(event).get("choices"), list):
            return False
        return all(
            isinstance(choice, dict) and (choice.get("delta") or not choice.get("message")) for choice in choices
        )

    def read(self, response: Json, choice: int | None) -> Proposal:
        # Choices that share an index, or have none, are parts of one message.
        parts: defaultdict[object, list[Json]] = defaultdict(list)
        for each in response["choices"] or ():
            parts[each.get("index") or 0].append(each)
        proposals = {}
        for place, each in enumerate(parts.values()):
            message = each[0]["message"] if len(each) == 1 else joined(part["message"] for part in each)
            finishes = [*(part for part in each[:-1] if part.get("finish_reason") or part.get("error")), each[-1]]
            proposals[place] = self._proposal(message, finishes, bool(response.get("error")))
        return chosen(proposals, choice, self.name)

    def read_stream(self, events: Sequence[Json], choice: int | None) -> Proposal:
        streams: defaultdict[int, _Stream] = defaultdict(_Stream)
        chunks = list(map(_chunk, events))
        only_one(_responses_in(chunks))
        for chunk in chunks:
            for each in chunk.get("choices") or ():
                streams[each.get("index") or 0].add(each)
        failed = any(chunk.get("error") or chunk.get("object") == "error" for chunk in chunks)
        proposals = {}
        for index, stream in streams.items():
            proposals[index] = proposal = self._proposal(stream.message(), [*stream.finishes, stream.last], failed)
            proposal.indexes = stream.labels()
        return chosen(proposals, choice, self.name)

    def _proposal(self, message: Json, finishes: list[Json], failed: bool) -> Proposal:
        """finishes: the choices that say how the message ended. All must be clean."""
        said = {name: value for name, value in message.items() if value or name != "tool_calls"}  # the API refuses []
        cut_off = STREAM_ERROR if failed else next(filter(None, map(_cut_off, finishes)), None)
        proposal = Proposal(self.name, [], cut_off, said=[said | {"role": "assistant"}])
        for item in message.get("tool_calls") or ():
            if (item.get("type") or "function") == "function":
                function = item["function"]
                proposal.calls.append(call_of(function.get("name"), function.get("arguments"), item.get("id"), item))
            else:
                proposal.handed_back.append(item)
        if (old := message.get("function_call")) and old.get("name") and not proposal.calls:
            proposal.handed_back.append({"type": "function_call", **old})
        if not (proposal.calls or proposal.handed_back):
            reasons = {
                str(each.get(name)).lower() for each in finishes for name in ("finish_reason", "native_finish_reason")
            }
            proposal.cut_off = cut_off or (NO_CALL if reasons & CALLS_FOLLOW else None)
            if not any(map(said.get, _SUBSTANCE)):
                proposal.said[0]["content"] = ""
        return proposal

    def declare(self, tools: Sequence[ToolSpec], strict: bool) -> list[Json]:
        declared = []
        for tool in tools:
            schema = for_openai(tool.parameters) if strict else None
            function: Json = {
                "name": tool.name,
                "description": tool.description,
                "parameters": schema or portable(tool.parameters),
            }
            if strict:
                function["strict"] = schema is not None
            declared.append({"type": "function", "function": function})
        return declared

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


def _chunk(event: Json) -> Json:
    """OpenAI's stream helper wraps a chunk as `chunk`, and Mistral's SDK as `data`."""
    inner = event.get("chunk") if event.get("type") == "chunk" else event.get("data")
    return inner if isinstance(inner, dict) and "choices" not in event else event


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
        self.finishes: list[Json] = []
        #: The chunk that had the finish reason. It is cleared if more of a call arrives afterwards.
        self.last: Json = {}
        self._deltas: list[Json] = []
        self._calls: list[_StreamedCall] = []
        self._by_index: dict[Any, _StreamedCall] = {}
        self._by_id: dict[tuple[Any, Any], _StreamedCall] = {}

    def add(self, choice: Json) -> None:
        fields = choice.get("delta") or {}
        if choice.get("finish_reason") and not self._calls and not fields.get("tool_calls"):
            # Some servers give the calls only in a whole message, with the finish.
            whole_calls = (choice.get("message") or {}).get("tool_calls") or ()
            fields = fields | {"tool_calls": [call | {"index": index} for index, call in enumerate(whole_calls)]}
        # DeepSeek needs its `reasoning_content` back even if it is empty.
        self._deltas.append({k: v for k, v in fields.items() if k != "tool_calls" and (v or k == "reasoning_content")})
        before = len(self._calls)
        for delta in fields.get("tool_calls") or ():
            self.last, delta = {}, delta | {"id": real_id(delta.get("id"))}
            (call := self._call_for(delta)).add(delta)
            self._by_id.setdefault((call.id, call.index), call)
        # Calls that begin in one chunk are listed side by side, so sharing an index does not make them one.
        seen = set()
        for call in self._calls[before:]:
            call.label = object() if call.index in seen else call.index
            seen.add(call.index)
        if choice.get("finish_reason") or choice.get("error"):
            self.last = choice
            self.finishes.append(choice)

    def message(self) -> Json:
        message = {"content": None, "role": "assistant"} | joined(self._deltas)
        return message | {"tool_calls": [call.item() for call in self._calls]} if self._calls else message

    def labels(self) -> list[object]:
        return [call.label for call in self._calls if call.kind == "function"]

    def _call_for(self, delta: Json) -> "_StreamedCall":
        """The call that a delta belongs to. Some servers omit the index or reuse it, so ids and names count too."""
        index, call_id = delta.get("index"), delta.get("id")
        call = self._by_index.get(index)
        if index is None and self._calls:
            call = call or self._calls[-1]
        if call and call_id and call.id != call_id:
            call = self._by_id.get((call_id, index), call)
        if call is None or call.is_followed_by(delta):
            self._calls.append(call := _StreamedCall(index))
        self._by_index[index] = call
        return call


class _StreamedCall:
    def __init__(self, index: Any) -> None:
        self.index = index
        self.label: object = index
        self.id: Any = None
        self._name = ""
        self._pieces: list[str] = []
        self._rest: Json = {}

    @property
    def kind(self) -> Any:
        return self._rest.get("type", "function")

    def is_followed_by(self, delta: Json) -> bool:
        """Whether this delta starts another call. In doubt, no: two calls joined by mistake are refused as bad JSON."""
        body = delta.get("function") or delta.get("custom") or {}
        if not (name := body.get("name")) or not self._name:
            return False
        if self.id and delta.get("id") and self.id != delta["id"]:
            return True
        if name != self._name:
            return bool(self._pieces)
        if self.id or not self._pieces or not to_text(body.get("arguments") or "").lstrip().startswith("{"):
            return False
        if self._pieces[-1].rstrip()[-1:] not in "}":  # saves parsing all the text again for each piece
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
        kind, text = self.kind, "".join(self._pieces)
        if kind == "custom":
            return self._rest | {"id": self.id, "custom": {"name": self._name, "input": text}}
        return self._rest | {"id": self.id, "type": kind, "function": {"name": self._name, "arguments": text}}
