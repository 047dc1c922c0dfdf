"""Scripted responses in each format. A call is (id, name, arguments as JSON text)."""

import json


def whole(format, calls, finish=None):
    match format:
        case "openai-chat":
            items = [{"id": i, "type": "function", "function": {"name": n, "arguments": a}} for i, n, a in calls]
            message = {"role": "assistant", "content": None, "tool_calls": items}
            return {"choices": [{"index": 0, "message": message, "finish_reason": finish or "tool_calls"}]}
        case "openai-responses":
            items = [{"type": "function_call", "call_id": i, "name": n, "arguments": a} for i, n, a in calls]
            return {"object": "response", "status": finish or "completed", "output": items}
        case "anthropic":
            blocks = [{"type": "tool_use", "id": i, "name": n, "input": json.loads(a)} for i, n, a in calls]
            return {"type": "message", "role": "assistant", "content": blocks, "stop_reason": finish or "tool_use"}
        case "gemini":
            parts = [{"functionCall": {"id": i, "name": n, "args": json.loads(a)}} for i, n, a in calls]
            return {"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": finish or "STOP"}]}
        case "ollama":
            items = [{"id": i, "function": {"name": n, "arguments": json.loads(a)}} for i, n, a in calls]
            message = {"role": "assistant", "content": "", "tool_calls": items}
            return {"message": message, "done": True, "done_reason": finish or "stop"}
        case "vercel-ai":
            content = [
                {"type": "tool-call", "toolCallId": i, "toolName": n, "input": json.loads(a)} for i, n, a in calls
            ]
            return {"finishReason": finish or "tool-calls", "content": content}
    blocks = [{"toolUse": {"toolUseId": i, "name": n, "input": json.loads(a)}} for i, n, a in calls]
    return {"output": {"message": {"role": "assistant", "content": blocks}}, "stopReason": finish or "tool_use"}


def chunk(*deltas, finish=None, index=0):
    return {"choices": [{"index": index, "delta": {"tool_calls": list(deltas)}, "finish_reason": finish}]}


def delta(index=None, id=None, name=None, arguments=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def parts(*calls, finish=None):
    return {"candidates": [{"content": {"parts": [{"functionCall": call} for call in calls]}, "finishReason": finish}]}


def stream(format, calls, size=3):
    """The last event is the finish."""
    return list(_STREAMS[format]([(*call, _split(call[2], size)) for call in calls]))


def _split(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def _chat(calls):
    for index, (call_id, name, _, pieces) in enumerate(calls):
        yield chunk(delta(index, call_id, name, "") | {"type": "function"})
        yield from (chunk(delta(index, arguments=piece)) for piece in pieces)
    yield chunk(finish="tool_calls")


def _responses(calls):
    yield {"type": "response.created", "response": {"status": "in_progress", "output": []}}
    body = whole("openai-responses", [call[:3] for call in calls])
    for index, (item, call) in enumerate(zip(body["output"], calls, strict=True)):
        yield {"type": "response.output_item.added", "output_index": index, "item": item | {"arguments": ""}}
        for piece in call[3]:
            yield {"type": "response.function_call_arguments.delta", "output_index": index, "delta": piece}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": body}


def _anthropic(calls):
    usage = {"input_tokens": 1, "output_tokens": 1}
    yield {"type": "message_start", "message": {"type": "message", "role": "assistant", "content": [], "usage": usage}}
    for index, (call_id, name, _, pieces) in enumerate(calls):
        block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for piece in pieces:
            body = {"type": "input_json_delta", "partial_json": piece}
            yield {"type": "content_block_delta", "index": index, "delta": body}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": usage}
    yield {"type": "message_stop"}


def _gemini(calls):
    for call_id, name, text, _ in calls:
        yield parts({"id": call_id, "name": name, "willContinue": True})
        for key, value in json.loads(text).items():
            piece = {"jsonPath": f"$.{key}", "stringValue" if isinstance(value, str) else "numberValue": value}
            yield parts({"partialArgs": [piece], "willContinue": True})
        yield parts({})
    yield parts(finish="STOP")


def _bedrock(calls):
    yield {"messageStart": {"role": "assistant"}}
    for index, (call_id, name, _, pieces) in enumerate(calls):
        at = {"contentBlockIndex": index}
        yield {"contentBlockStart": at | {"start": {"toolUse": {"toolUseId": call_id, "name": name}}}}
        yield from ({"contentBlockDelta": at | {"delta": {"toolUse": {"input": piece}}}} for piece in pieces)
        yield {"contentBlockStop": at}
    yield {"messageStop": {"stopReason": "tool_use"}}


def _ollama(calls):
    for call in calls:
        yield {"message": whole("ollama", [call[:3]])["message"], "done": False}
    yield whole("ollama", [])


def _vercel(calls):
    yield from ({"type": "start"}, {"type": "start-step"})
    for call_id, name, text, pieces in calls:
        yield {"type": "tool-input-start", "id": call_id, "toolName": name}
        yield from ({"type": "tool-input-delta", "id": call_id, "delta": piece} for piece in pieces)
        yield {"type": "tool-input-end", "id": call_id}
        yield from whole("vercel-ai", [(call_id, name, text)])["content"]
    yield {"type": "finish-step", "finishReason": "tool-calls"}


_STREAMS = {
    "ollama": _ollama,
    "vercel-ai": _vercel,
    "openai-chat": _chat,
    "openai-responses": _responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "bedrock": _bedrock,
}
