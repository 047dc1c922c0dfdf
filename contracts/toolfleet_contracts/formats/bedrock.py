"""Amazon Bedrock Converse, as boto3 gives and takes it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from toolfleet_contracts.calls import Call, ToolSpec
from toolfleet_contracts.formats import images
from toolfleet_contracts.formats.base import (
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
from toolfleet_contracts.formats.pieces import joined
from toolfleet_contracts.formats.property_names import with_aliases
from toolfleet_contracts.formats.strict import for_anthropic
from toolfleet_contracts.results import Result

_EVENTS = frozenset({"messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop"})


class Bedrock:
    name = "bedrock"
    call_fields = CallFields("toolUseId", "name", "input", id_pattern=r"[A-Za-z0-9_.:-]{1,64}")
    image_limits = images.BEDROCK

    def recognises(self, response: Json) -> bool:
        return isinstance(output := response.get("output"), dict) and ("message" in output or "stopReason" in response)

    def recognises_event(self, event: Json) -> bool:
        return not _EVENTS.isdisjoint(event)

    def read(self, response: Json, choice: int | None) -> Proposal:
        message = response["output"].get("message") or {}
        return self._proposal(message.get("content") or [], response.get("stopReason"), {}, {})

    def read_stream(self, events: Sequence[Json], choice: int | None) -> Proposal:
        only_one(starts := sum("messageStart" in event for event in events))
        blocks: list[Json] = []
        open_at: dict[int, int] = {}  # for each open block, its index in the events and its position in `blocks`
        pieces: defaultdict[int, list[str]] = defaultdict(list)
        deltas: defaultdict[int, list[Json]] = defaultdict(list)
        indexes: dict[int, object] = {}
        reason = None
        cut_off = None if starts else "its beginning is missing"
        for kind, body in (entry for event in events for entry in event.items()):
            if kind == "contentBlockStart":
                index = body["contentBlockIndex"]
                if (place := open_at.get(index)) is not None and "toolUse" in blocks[place]:
                    is_repeat = blocks[place] == body["start"] and place not in pieces
                    cut_off = cut_off if is_repeat else OPEN_CALL
                indexes[len(blocks)] = index
                open_at[index] = len(blocks)
                blocks.append({name: dict(start) for name, start in body["start"].items()})
            elif kind == "contentBlockDelta":
                if body["contentBlockIndex"] not in open_at:  # only tool blocks have a start event
                    open_at[body["contentBlockIndex"]] = len(blocks)
                    blocks.append({})
                place = open_at[body["contentBlockIndex"]]
                if "toolUse" not in body["delta"]:
                    deltas[place].append(body["delta"])
                elif "toolUse" in blocks[place]:
                    pieces[place].append(body["delta"]["toolUse"].get("input") or "")
                else:
                    raise Malformed("arguments belong to no open call")
            elif kind == "contentBlockStop":
                open_at.pop(body["contentBlockIndex"], None)
            elif kind == "messageStop":
                reason = body.get("stopReason")
            elif kind.endswith("Exception"):
                cut_off = STREAM_ERROR
        texts = {place: text for place, parts in pieces.items() if (text := "".join(parts))}
        for place, block in enumerate(blocks):
            _apply_deltas(block, joined(deltas[place]))
            if "toolUse" in block and (place in texts or "input" not in block["toolUse"]):
                block["toolUse"]["input"] = for_history(texts.get(place, ""))
        if any("toolUse" in blocks[place] for place in open_at.values()):
            cut_off = cut_off or OPEN_CALL
        proposal = self._proposal(blocks, reason, texts, indexes)
        proposal.cut_off = (proposal.cut_off if reason else None) or cut_off or proposal.cut_off
        return proposal

    def _proposal(
        self, blocks: list[Json], reason: object, texts: Mapping[int, str], indexes: Mapping[int, object]
    ) -> Proposal:
        # Bedrock sends blank text blocks, and refuses them in a request.
        kept = [block for block in blocks if block and block.get("text", "-").strip()]
        labels: list[object] = []
        proposal = Proposal(
            self.name, [], said=[{"role": "assistant", "content": kept}] if kept else [], indexes=labels
        )
        for place, block in enumerate(blocks):
            if (use := block.get("toolUse")) is None or use.get("type") == "server_tool_use":
                continue
            if use.get("type") in (None, "tool_use"):
                arguments = texts.get(place, as_value(use.get("input")))
                proposal.calls.append(call_of(use.get("name"), arguments, use.get("toolUseId"), use))
                labels.append(indexes.get(place, object()))
            else:
                proposal.handed_back.append(use)
        proposal.cut_off = ending(reason, proposal)
        return proposal

    def declare(self, tools: Sequence[ToolSpec], strict: bool) -> list[Json]:
        schemas = [with_aliases(tool.parameters) for tool in tools]
        reduced = for_anthropic(schemas) if strict else [None] * len(tools)
        declared = []
        for tool, schema, made in zip(tools, schemas, reduced, strict=True):
            spec = {"name": tool.name, "description": tool.description or tool.name}  # Bedrock refuses an empty one
            flag = {"strict": True} if made else {}
            declared.append({"toolSpec": {**spec, "inputSchema": {"json": made or portable(schema)}, **flag}})
        return declared

    def messages(self, answered: Sequence[tuple[Call, Result]]) -> list[Json]:
        blocks = []
        for _, result in answered:
            pictures = [
                {"image": {"format": image.media_type.removeprefix("image/"), "source": {"bytes": image.data}}}
                for image in result.images
            ]
            body: Json = {"toolUseId": result.call_id, "content": [{"text": result.text()}, *pictures]}
            blocks.append({"toolResult": body | {"status": "error"} if result.is_error else body})
        return [{"role": "user", "content": blocks}]

    def notice(self, text: str) -> Json:
        return {"role": "user", "content": [{"text": text}]}


def _apply_deltas(block: Json, delta: Json) -> None:
    """`delta` is all of the block's deltas, joined."""
    if "text" in delta:
        block["text"] = delta["text"]
    if "toolResult" in delta:
        block["toolResult"]["content"] = delta["toolResult"]
    if reasoning := delta.get("reasoningContent"):
        is_redacted = "redactedContent" in reasoning
        block["reasoningContent"] = reasoning if is_redacted else {"reasoningText": {"text": ""} | reasoning}
