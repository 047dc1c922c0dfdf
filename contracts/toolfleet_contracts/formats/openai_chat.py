"""OpenAI Chat Completions, and the many servers that imitate it."""

from collections.abc import Sequence
from typing import Any

from toolfleet_contracts.calls import Call, ToolSpec
from toolfleet_contracts.formats.base import Json, Proposal
from toolfleet_contracts.results import Result


class OpenAIChat:
    name = "openai-chat"

    def recognises(self, response: Any) -> bool:
        return isinstance(response, dict) and "choices" in response

    def read(self, response: Any) -> Proposal:
        (choice,) = response["choices"]
        calls = [
            Call(item["function"]["name"], item["function"].get("arguments"), item.get("id"))
            for item in choice["message"].get("tool_calls") or ()
        ]
        reason = choice.get("finish_reason")
        return Proposal(self.name, calls, None if reason in ("tool_calls", "stop") else str(reason))

    def declare(self, tools: Sequence[ToolSpec], strict: bool) -> list[Json]:
        fields = {"name", "description", "parameters"}
        return [{"type": "function", "function": tool.model_dump(include=fields)} for tool in tools]

    def messages(self, answered: Sequence[tuple[Call, Result]]) -> list[Json]:
        return [{"role": "tool", "tool_call_id": r.call_id, "content": r.text()} for _, r in answered]

    def notice(self, text: str) -> Json:
        return {"role": "user", "content": text}
