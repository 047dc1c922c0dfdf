"""Declaring more tools than a model should see at once."""

from collections.abc import Collection, Sequence
from typing import Any

from toolfleet_contracts import formats
from toolfleet_contracts.calls import ToolSpec
from toolfleet_contracts.errors import InvalidRequest

Json = dict[str, Any]

#: The most tools that the format's own provider takes in a request. Compatible servers may take more.
_MOST = {"openai-chat": 128, "gemini": 512}
#: The provider's own search tool, in the formats that have deferred loading.
_SEARCH: dict[str, Json] = {
    "anthropic": {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"},
    "openai-responses": {"type": "tool_search"},
}


class TooManyTools(UserWarning):
    """The provider would refuse a request with this many tools."""


def declare(
    format: str, tools: Sequence[ToolSpec], strict: bool, defer: bool, loaded: Collection[str]
) -> tuple[list[Json], str | None]:
    """Returns the declarations, and a warning if there are more than the provider takes."""
    provider = formats.named(format)
    declared = provider.declare(tools, strict)
    if defer:
        declared = _deferred(provider.name, declared, {loaded} if isinstance(loaded, str) else loaded)
    return declared, _too_many(provider.name, len(tools))


def _too_many(format: str, count: int) -> str | None:
    if count <= _MOST.get(format, count):
        return None
    return (
        f"These are {count} tools, and the provider of the format {format!r} takes at most {_MOST[format]}. "
        "Narrow them with tags, only or query, or let the model find them with fleet.add_tool_search()."
    )


def _deferred(format: str, declarations: list[Json], loaded: Collection[str]) -> list[Json]:
    """Has the provider load each tool that is not in `loaded` only once the model has searched for it."""
    if format not in _SEARCH:
        raise InvalidRequest(
            f"Only {' and '.join(_SEARCH)} have deferred loading of tools. For {format}, use fleet.add_tool_search()."
        )
    marked = [each if each["name"] in loaded else each | {"defer_loading": True} for each in declarations]
    return [dict(_SEARCH[format]), *marked] if marked != declarations else marked
