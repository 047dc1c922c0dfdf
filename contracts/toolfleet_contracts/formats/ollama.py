"""Ollama's own chat API, `/api/chat`."""

from collections.abc import Iterator, Sequence
from typing import Any

from toolfleet_contracts.calls import Call, ToolSpec
from toolfleet_contracts.formats.base import (
    NO_FINISH,
    STREAM_ERROR,
    CallFields,
    Json,
    Proposal,
    as_value,
    call_of,
    only_one,
    unclean,
)
from toolfleet_contracts.formats.declarations import described, portable, target
from toolfleet_contracts.formats.images import ImageLimits
from toolfleet_contracts.formats.pieces import joined
from toolfleet_contracts.results import Result

#: Ollama finishes with `stop` whether or not there are tool calls.
_CLEAN = frozenset({"stop"})
#: All that Ollama's Python client sends of a property.
_KEPT = ("type", "description", "enum", "items")


class Ollama:
    name = "ollama"
    call_fields = CallFields("id", "name", "arguments", inside="function", needs_id=False)
    # The Python client reads an image's text as a path if there is such a file, so other data must not reach it.
    image_limits = ImageLimits(known_only=True)

    def recognises(self, response: Json) -> bool:
        return "done" in response and isinstance(response.get("message"), dict)

    def recognises_event(self, event: Json) -> bool:
        return self.recognises(event)

    def read(self, response: Json, choice: int | None) -> Proposal:
        return self.read_stream([response], choice)

    def read_stream(self, events: Sequence[Json], choice: int | None) -> Proposal:
        end = next((place for place, event in enumerate(events) if event.get("done") is True), len(events))
        only_one(1 + any(event != events[end] and not event.get("error") for event in events[end + 1 :]))
        deltas = [event.get("message") or {} for event in events[: end + 1]]
        items = [item for delta in deltas for item in delta.get("tool_calls") or ()]
        message = {"content": ""} | joined(delta | {"tool_calls": None} for delta in deltas) | {"role": "assistant"}
        calls = [
            call_of(item["function"].get("name"), as_value(item["function"].get("arguments")), item.get("id"), item)
            for item in items
        ]
        cut_off = unclean([events[end].get("done_reason")], _CLEAN) if end < len(events) else NO_FINISH
        if any(event.get("error") for event in events):
            cut_off = STREAM_ERROR
        said = [message | {"tool_calls": items} if items else message]
        return Proposal(self.name, calls, cut_off, said=said, indexes=list(_labels(deltas)))

    def declare(self, tools: Sequence[ToolSpec], strict: bool) -> list[Json]:
        """`strict` is ignored: Ollama has no such mode."""
        declared = []
        for tool in tools:
            schema = portable(tool.parameters)
            schema["properties"] = {name: _property(form, schema) for name, form in schema["properties"].items()}
            rules = (
                f" {schema['description']}" if schema.get("description") != tool.parameters.get("description") else ""
            )
            function = {"name": tool.name, "description": tool.description + rules, "parameters": schema}
            declared.append({"type": "function", "function": function})
        return declared

    def messages(self, answered: Sequence[tuple[Call, Result]]) -> list[Json]:
        return [
            {"role": "tool", "tool_name": call.name, "content": result.text()}
            | ({"tool_call_id": result.call_id} if call.id else {})
            | ({"images": [image.base64 for image in result.images]} if result.images else {})
            for call, result in answered
        ]

    def notice(self, text: str) -> Json:
        return {"role": "user", "content": text}


def _labels(deltas: Sequence[Json]) -> Iterator[object]:
    """A label that a call shares only with a whole copy of itself, at the same index, in another event."""
    for delta in deltas:
        seen = set()
        for item in delta.get("tool_calls") or ():
            label = repr(item["function"])
            yield object() if item["function"].get("index") is None or label in seen else label
            seen.add(label)


def _property(form: Any, root: Json) -> Json:
    """A property in the keywords that reach the model. Its other rules go into the description."""
    form = _resolved(form, root)
    branches = [_resolved(branch, root) for branch in form.get("anyOf") or form.get("oneOf") or ()]
    if branches and all(isinstance(branch.get("type"), str) for branch in branches):
        kinds = list(dict.fromkeys(branch["type"] for branch in branches))
        others = [branch for branch in branches if branch["type"] != "null"]
        own = {name: value for name, value in form.items() if name not in ("anyOf", "oneOf")}
        form = (others[0] if len(others) == 1 else {"anyOf": branches}) | own
        form["type"] = kinds if len(kinds) > 1 else kinds[0]
    kept = {name: form[name] for name in _KEPT if name in form}
    return described(kept, {name: value for name, value in form.items() if name not in (*_KEPT, "title")})


def _resolved(form: Any, root: Json) -> Json:
    if not isinstance(form, dict):
        return {}
    if not isinstance(found := target(root, form.get("$ref", "")), dict) or found is root:
        return form
    return found | {name: value for name, value in form.items() if name != "$ref"}
