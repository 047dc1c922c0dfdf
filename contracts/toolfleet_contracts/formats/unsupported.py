"""Formats that are known and not read, so that a refusal can name one and say what to use instead."""

from toolfleet_contracts.formats.base import Json

_COHERE_EVENTS = ("message-start", "message-end", "content-delta", "tool-plan-delta", "tool-call-start")


def unsupported(value: Json) -> str | None:
    """What this response or event is, and what to do."""
    kind, thing, event = (str(value.get(name)) for name in ("type", "object", "event_type"))
    if thing == "interaction" or event.startswith("interaction."):
        return _instead("Gemini's Interactions API", "generateContent, whose format is gemini")
    if (
        ("finish_reason" in value and isinstance(value.get("message"), dict) and "index" not in value)
        or kind in _COHERE_EVENTS
        or "generation_id" in value
        or event in ("stream-start", "stream-end")
    ):
        return _instead("Cohere's own chat API", "Cohere's Compatibility API, whose format is openai-chat")
    if "done" in value and isinstance(value.get("response"), str):
        return _instead("Ollama's generate API", "its chat API, whose format is ollama")
    if thing == "text_completion":
        return _instead("OpenAI's Completions API", "Chat Completions, whose format is openai-chat")
    if thing.startswith("thread.") or str(value.get("event")).startswith("thread."):
        return _instead("OpenAI's Assistants API", "the Responses API, whose format is openai-responses")
    if thing == "conversation.response" or str(value.get("event")).startswith("conversation.response."):
        return _instead("Mistral's Conversations API", "its chat API, whose format is openai-chat")
    if isinstance(output := value.get("output"), dict) and "choices" in output:
        return _instead("DashScope's own API", "its OpenAI-compatible mode, whose format is openai-chat")
    if value.keys() >= {"body", "contentType"} or (isinstance(chunk := value.get("chunk"), dict) and "bytes" in chunk):
        return _instead("Bedrock's InvokeModel", "Converse, whose format is bedrock, or pass the parsed body")
    if kind in ("ai", "AIMessageChunk"):
        return _instead("LangChain", "toolfleet_producers.adapters.langchain")
    if value.get("kind") == "response" and "parts" in value:
        return _instead("pydantic-ai", "toolfleet_producers.adapters.pydantic_ai")
    parts = value.get("content") or value.get("parts")
    if isinstance(parts, list) and any(isinstance(part, dict) and "toolCallId" in part for part in parts):
        return (
            "This is a message of the Vercel AI SDK, which does not say whether the model finished. "
            "Send { finishReason: result.finishReason, content: result.content }."
        )
    return None


def _instead(source: str, advice: str) -> str:
    return f"This is from {source}, which is not a supported format. Use {advice}."
