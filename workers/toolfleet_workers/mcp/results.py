"""A mounted tool's result as an output. Nothing in `content` or `structuredContent` is dropped, or shown twice."""

import base64
import contextlib
import json
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from mcp import types

from toolfleet_contracts import Image
from toolfleet_workers.tools.plain_data import data_in

#: Shorter base64 may be in a text by chance.
_MIN_BASE64 = 16
_BINARY_NOTE = "[the binary content of this result]"


def output_of(result: types.CallToolResult) -> Any:
    """The structured content first, and then each block that says something else."""
    structured, blocks = result.structured_content, result.content
    binary = [data for data in map(_base64_of, blocks) if len(data) >= _MIN_BASE64]
    values = [_value(block) for block in blocks]
    if structured is not None and (structured != {} or not values):
        texts = set(_texts(structured))
        # Python servers wrap a value that is not an object, and send each item of a list as a block of its own.
        wrapped = list(structured.values()) if isinstance(structured, dict) and len(structured) == 1 else []
        items = wrapped[0] if wrapped and isinstance(wrapped[0], list) else []
        values = _without_items(values, items)
        values = [
            _without_text(value, texts)
            for value in values
            if not (isinstance(value, str) and value in texts)
            and not any(_repeats(value, whole) for whole in (structured, *wrapped))
        ]
        values.insert(0, structured)
    values = _without_binary(values, binary) if binary else values
    return values[0] if len(values) == 1 else values or None


def error_text(result: types.CallToolResult) -> str:
    """The texts come first, since a long message is cut."""
    output = output_of(result)
    parts = output if isinstance(output, list) and output is not result.structured_content else [output]
    return "\n".join(_as_text(part) for part in sorted(parts, key=lambda part: not isinstance(part, str)) if part)


def _as_text(part: Any) -> str:
    if isinstance(part, Image):
        return "[an image was left out]"
    return part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)


def _repeats(value: Any, data: Any) -> bool:
    """Whether a block is the data as text."""
    if not isinstance(value, str):
        return False
    try:
        return bool(value == data or json.loads(value) == data)
    except (ValueError, RecursionError):
        return False


def _without_items(values: list[Any], items: list[Any]) -> list[Any]:
    """The blocks without those that repeat the items in order. Other blocks may lie between them."""
    waiting = deque(item for item in items if not (isinstance(item, dict) and item.get("type") in ("image", "audio")))
    kept = []
    for value in values:
        if waiting and _repeats(value, waiting[0]):
            waiting.popleft()
        else:
            kept.append(value)
    return kept


def _texts(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from _texts(part)


def _without_text(value: Any, shown: set[str]) -> Any:
    """An embedded resource without its text, if the structured content has that."""
    if isinstance(value, dict) and value.get("resource", {}).get("text") in shown:
        del value["resource"]["text"]
    return value


def _without_binary(data: Any, binary: Sequence[str]) -> Any:
    if isinstance(data, dict):
        return {name: _without_binary(part, binary) for name, part in data.items()}
    if isinstance(data, list):
        return [_without_binary(part, binary) for part in data]
    if isinstance(data, str):
        for each in binary:
            data = data.replace(each, _BINARY_NOTE)
    return data


def _base64_of(block: types.ContentBlock) -> str:
    match block:
        case types.ImageContent() | types.AudioContent():
            return block.data
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return resource.blob
    return ""


def _value(block: types.ContentBlock) -> Any:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            try:
                return Image.from_bytes(base64.b64decode(block.data), block.mime_type)
            except ValueError:
                return "[an image was left out: models do not take its encoding]"
        case types.ResourceLink() | types.EmbeddedResource(resource=types.TextResourceContents()):
            return block.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"meta", "annotations"})
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            with contextlib.suppress(ValueError):
                data = base64.b64decode(resource.blob)
                if isinstance(text := data_in(data), str):
                    about = resource.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"meta", "blob"})
                    return {"type": block.type, "resource": about | {"text": text}}
                if resource.mime_type and resource.mime_type.startswith("image/"):
                    return Image.from_bytes(data, resource.mime_type)
    return f"[binary content was left out: {block.type}]"
