"""Anthropic Messages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from toolfleet_contracts.calls import Call, ToolSpec
from toolfleet_contracts.formats import images
from toolfleet_contracts.formats.base import (
    NO_FINISH,
    OPEN_CALL,
    STREAM_ERROR,
    CallFields,
    Json,
    Malformed,
    Proposal,
    as_value,
    call_of,
    ending,
    for_history,
    only_one,
)
from toolfleet_contracts.formats.declarations import portable
from toolfleet_contracts.formats.property_names import with_aliases
from toolfleet_contracts.formats.strict import for_anthropic
from toolfleet_contracts.results import Result

_EVENTS = ("message_start", "message_delta", "message_stop", "ping")


class Anthropic:
    name = "anthropic"
    call_fields = CallFields("id", "name", "input", id_pattern=r"[A-Za-z0-9_-]+")
    image_limits = images.ANTHROPIC

    def recognises(self, response: Json) -> bool:
        return "content" in response and (response.get("type") == "message" or "stop_reason" in response)

    def recognises_event(self, event: Json) -> bool:
        return event.get("type") in _EVENTS or str(event.get("type")).startswith("content_block_")

    def read(self, response: Json, choice: int | None) -> Proposal:
        return self._proposal(response["content"] or [], response.get("stop_reason"), {}, {})

    def read_stream(self, events: Sequence[Json], choice: int | None) -> Proposal:
        kinds = [event.get("type") for event in events]
        blocks: list[Json] = []
        open_at: dict[int, int] = {}  # for each open block, its index in the events and its position in `blocks`
        pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        indexes: dict[int, object] = {}
        reason = cut_off = None
        for kind, event in zip(kinds, events, strict=True):
            if kind == "message_start":
                only_one(1 + bool(blocks or reason))  # gateways may repeat it before anything else
                blocks += map(dict, event["message"].get("content") or ())
                reason = event["message"].get("stop_reason")
            elif kind == "content_block_start":
                if (place := open_at.get(event["index"])) is not None and blocks[place]["type"] == "tool_use":
                    is_repeat = blocks[place] == event["content_block"] and (place, "partial_json") not in pieces
                    cut_off = cut_off if is_repeat else OPEN_CALL
                indexes[len(blocks)] = event["index"]
                open_at[event["index"]] = len(blocks)
                blocks.append(dict(event["content_block"]))
            elif kind == "content_block_delta":
                if (place := open_at.get(event["index"])) is None:
                    raise Malformed("a delta belongs to no open block")
                for name, piece in event["delta"].items():
                    if name == "citation":
                        blocks[place]["citations"] = [*(blocks[place].get("citations") or ()), piece]
                    elif name != "type" and piece and (name == "partial_json" or isinstance(piece, str)):
                        pieces[place, name].append(piece)
            elif kind == "content_block_stop":
                open_at.pop(event["index"], None)
                if event.get("incomplete"):
                    cut_off = "a block is incomplete"
            elif kind == "message_delta":
                reason = event["delta"].get("stop_reason") or reason
            elif kind == "error":
                cut_off = STREAM_ERROR
        texts = {}
        for (place, name), parts in pieces.items():
            if name == "partial_json":
                if (text := "".join(parts)).strip() != "{}" or not blocks[place].get("input"):
                    texts[place], blocks[place]["input"] = text, for_history(text)
            else:
                blocks[place][name] = (blocks[place].get(name) or "") + "".join(parts)
        if "message_start" not in kinds:
            cut_off = cut_off or "its beginning is missing"
        if "message_stop" not in kinds:
            cut_off = cut_off or NO_FINISH
        if any(blocks[place]["type"] == "tool_use" for place in open_at.values()):
            cut_off = cut_off or OPEN_CALL
        for place in open_at.values():
            if blocks[place]["type"] == "thinking":  # unfinished, it has no signature, so the API would refuse it
                blocks[place] = {"type": "text", "text": ""}
        proposal = self._proposal(blocks, reason, texts, indexes)
        proposal.cut_off = (proposal.cut_off if reason else None) or cut_off or proposal.cut_off
        return proposal

    def _proposal(
        self, blocks: list[Json], reason: object, texts: Mapping[int, str], indexes: Mapping[int, object]
    ) -> Proposal:
        # The API refuses blank text, and a thinking block without the field `signature`.
        kept = [
            block | {"signature": block.get("signature") or ""} if block["type"] == "thinking" else block
            for block in blocks
            if block["type"] != "text" or (block.get("text") or "").strip()
        ]
        labels: list[object] = []
        proposal = Proposal(
            self.name, [], said=[{"role": "assistant", "content": kept}] if kept else [], indexes=labels
        )
        for place, block in enumerate(blocks):
            if block["type"] == "fallback" and (proposal.calls or proposal.handed_back):
                proposal.cut_off = "another model took over after a call"
            elif block["type"] == "tool_use" and block.get("toolset_name"):  # the fleet declares no toolsets
                proposal.handed_back.append(block)
            elif block["type"] == "tool_use":
                arguments = texts.get(place, as_value(block.get("input")))
                proposal.calls.append(call_of(block.get("name"), arguments, block.get("id"), block))
                labels.append(indexes.get(place, object()))
        proposal.cut_off = ending(reason, proposal) or proposal.cut_off
        return proposal

    def declare(self, tools: Sequence[ToolSpec], strict: bool) -> list[Json]:
        schemas = [with_aliases(tool.parameters) for tool in tools]
        reduced = for_anthropic(schemas) if strict else [None] * len(tools)
        return [
            {"name": tool.name, "description": tool.description, "input_schema": made or portable(schema)}
            | ({"strict": True} if made else {})
            for tool, schema, made in zip(tools, schemas, reduced, strict=True)
        ]

    def messages(self, answered: Sequence[tuple[Call, Result]]) -> list[Json]:
        blocks = [
            {"type": "tool_result", "tool_use_id": r.call_id, "content": _content(r), "is_error": r.is_error}
            for _, r in answered
        ]
        return [{"role": "user", "content": blocks}]

    def notice(self, text: str) -> Json:
        return {"role": "user", "content": text}


def _content(result: Result) -> str | list[Json]:
    if result.is_error or not result.images:  # an error may hold only text
        return result.text()
    pictures = [
        {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.base64}}
        for image in result.images
    ]
    return [{"type": "text", "text": result.text()}, *pictures]
