"""Anthropic Messages."""

from collections.abc import Sequence
from typing import Any

from toolfleet_contracts.calls import Call, ToolSpec
from toolfleet_contracts.formats.base import Json, Proposal
from toolfleet_contracts.results import Result


class Anthropic:
    name = "anthropic"

    def recognises(self, response: Any) -> bool:
        return isinstance(response, dict) and response.get("type") == "message" and "content" in response

    def read(self, response: Any) -> Proposal:
        calls = [
            Call(block["name"], block.get("input"), block.get("id"))
            for block in response["content"]
            if block["type"] == "tool_use"
        ]
        reason = response.get("stop_reason")
        return Proposal(self.name, calls, None if reason == "tool_use" else str(reason))

    def declare(self, tools: Sequence[ToolSpec], strict: bool) -> list[Json]:
        return [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in tools]

    def messages(self, answered: Sequence[tuple[Call, Result]]) -> list[Json]:
        blocks = [
            {"type": "tool_result", "tool_use_id": r.call_id, "content": r.text(), "is_error": r.is_error}
            for _, r in answered
        ]
        return [{"role": "user", "content": blocks}]

    def notice(self, text: str) -> Json:
        return {"role": "user", "content": text}
