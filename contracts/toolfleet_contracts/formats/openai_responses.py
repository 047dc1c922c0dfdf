"""OpenAI Responses."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from toolfleet_contracts.calls import Call, ToolSpec
from toolfleet_contracts.formats.base import (
    NO_FINISH,
    OPEN_CALL,
    STREAM_ERROR,
    CallFields,
    Json,
    Malformed,
    Proposal,
    call_of,
    data_url,
    only_one,
    unclean,
)
from toolfleet_contracts.formats.declarations import portable
from toolfleet_contracts.formats.images import ImageLimits
from toolfleet_contracts.formats.strict import for_openai
from toolfleet_contracts.results import Result

_CLEAN = frozenset({"completed"})
_LAST_EVENTS = frozenset({"response.completed", "response.incomplete", "response.failed", "response.done"})
#: These have a `call_id`, and yet the provider answers them itself.
_ANSWERED_BY_PROVIDER = frozenset(
    {
        "program", "clock_call", "mcp_call", "web_search_call", "file_search_call", "code_interpreter_call",
        "image_generation_call",
    }
)  # fmt: skip


class OpenAIResponses:
    name = "openai-responses"
    call_fields = CallFields("call_id", "name", "arguments", as_text=True, id_pattern=r"(?s).{1,64}")
    image_limits = ImageLimits()

    def recognises(self, response: Json) -> bool:
        return response.get("object") == "response" or (
            isinstance(response.get("output"), list) and "stopReason" not in response
        )

    def recognises_event(self, event: Json) -> bool:
        return str(event.get("type")).startswith("response.")

    def read(self, response: Json, choice: int | None) -> Proposal:
        return self._proposal(response.get("output") or [], _cut_off(response))

    def read_stream(self, events: Sequence[Json], choice: int | None) -> Proposal:
        only_one(sum(event.get("type") == "response.created" for event in events))
        items: dict[Any, Json] = {}
        still_open: set[Any] = set()
        texts: defaultdict[Any, list[str]] = defaultdict(list)
        output: list[Json] = []
        endings: list[str | None] = []
        for event in events:
            kind, key = event.get("type"), _key(event)
            if kind == "response.output_item.added":
                if items.get(key, {}).get("type") == "function_call" and _id(items[key]) != _id(event["item"]):
                    items[object()] = _with_arguments(items.pop(key), texts.pop(key, []))  # the index is reused
                    if key in still_open:
                        raise Malformed("two open calls have the same output_index")
                items[key] = event["item"]
                still_open.add(key)
            elif kind == "response.output_item.done":
                if key in items and key not in still_open and _id(items[key]) != _id(event["item"]):
                    items[object()] = items.pop(key)
                items[key] = event["item"]
                still_open.discard(key)
            elif kind == "response.function_call_arguments.delta":
                texts[key].append(event["delta"])
            elif kind == "response.function_call_arguments.done" and event.get("arguments"):
                texts[key] = [event["arguments"]]
            elif kind in _LAST_EVENTS:
                output = event["response"].get("output") or output
                endings.append(_cut_off({"status": str(kind).removeprefix("response.")} | event["response"]))
        cut_off = next(filter(None, endings), None) if endings else NO_FINISH
        if any(event.get("type") in ("error", "response.error") or event.get("error") for event in events):
            cut_off = STREAM_ERROR
        if texts.keys() - items.keys() and not _count_calls([*items.values(), *output]):
            cut_off = cut_off or "arguments came for a call that is missing"
        streamed = [_with_arguments(item, texts[key]) for key, item in items.items()]
        # The last event should repeat every item, but some servers leave it empty.
        if output and _count_calls(output) >= _count_calls(streamed):
            known = {_id(item): [item.get("arguments") or ""] for item in streamed if _id(item)}
            return self._proposal([_with_arguments(item, known.get(_id(item), [])) for item in output], cut_off)
        if any(items[key].get("call_id") or items[key]["type"] == "function_call" for key in still_open):
            cut_off = cut_off or OPEN_CALL
        return self._proposal(streamed, cut_off)

    def _proposal(self, items: list[Json], cut_off: str | None) -> Proposal:
        items = _without_repeated_text(items)
        proposal = Proposal(self.name, [], cut_off, said=items)
        answered = {item.get("call_id") for item in items if item["type"].endswith("_output")} - {None, ""}
        for item in items:
            if item.get("call_id") in answered:
                continue
            if item["type"] == "function_call":
                proposal.calls.append(call_of(item.get("name"), item.get("arguments"), item.get("call_id"), item))
            elif _needs_answer(item):
                proposal.handed_back.append(item)
            else:
                continue
            # `in_progress` is not a cut-off: a call made by a `program` item has that status until it is answered.
            if item.get("status") not in (None, "completed", "in_progress"):
                proposal.cut_off = proposal.cut_off or f"a call is {item['status']}"
        return proposal

    def declare(self, tools: Sequence[ToolSpec], strict: bool) -> list[Json]:
        schemas = [for_openai(tool.parameters) if strict else None for tool in tools]
        return [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": schema or portable(tool.parameters),
                "strict": schema is not None,  # left out, it would mean "try"
            }
            for tool, schema in zip(tools, schemas, strict=True)
        ]

    def messages(self, answered: Sequence[tuple[Call, Result]]) -> list[Json]:
        items = []
        for call, result in answered:
            item: Json = {"type": "function_call_output", "call_id": result.call_id, "output": result.text()}
            if result.images:
                images = [{"type": "input_image", "image_url": data_url(image)} for image in result.images]
                item["output"] = [{"type": "input_text", "text": item["output"]}, *images]
            if call.echo.get("namespace"):
                item |= {"name": call.name, "namespace": call.echo["namespace"]}
            if call.echo.get("type") == "function_call" and call.echo.get("caller"):
                item["caller"] = call.echo["caller"]
            items.append(item)
        return items

    def notice(self, text: str) -> Json:
        return {"role": "user", "content": text}


def _cut_off(response: Json) -> str | None:
    if response.get("error"):
        return STREAM_ERROR
    if reason := (response.get("incomplete_details") or {}).get("reason"):
        return str(reason)
    return unclean([response.get("status")], _CLEAN)


def _needs_answer(item: Json) -> bool:
    """Whether the application must answer this item. An unknown kind of call counts, so that it is not dropped."""
    kind = item["type"]
    if kind in _ANSWERED_BY_PROVIDER or kind.endswith("_output") or item.get("execution") == "server":
        return False
    if kind == "shell_call":
        return (item.get("environment") or {}).get("type") in (None, "local")
    return bool(kind == "mcp_approval_request" or item.get("call_id") or item.get("execution") == "client")


def _key(event: Json) -> Any:
    if event.get("output_index") is not None:
        return event["output_index"]
    return event.get("item_id") or (event.get("item") or {}).get("id")


def _id(item: Json) -> Any:
    return item.get("call_id") or item.get("id")


def _count_calls(items: Sequence[Json]) -> int:
    return sum(item["type"] == "function_call" or _needs_answer(item) for item in items)


def _with_arguments(item: Json, pieces: Sequence[str]) -> Json:
    """Fill in arguments that came only as deltas, so that the call does not run as if it had none."""
    if item["type"] == "function_call" and (item.get("arguments") or "{}") == "{}":
        return item | {"arguments": "".join(pieces) or item.get("arguments") or ""}
    return item


def _without_repeated_text(items: list[Json]) -> list[Json]:
    """The API refuses a history that has an item's id twice. Repeated calls are dealt with for all formats alike."""
    latest: dict[object, Json] = {}
    kept = []
    for item in items:
        if item["type"] not in ("reasoning", "message") or not item.get("id") or latest.get(item["id"]) != item:
            kept.append(item)
        latest[item.get("id")] = item
    return kept
