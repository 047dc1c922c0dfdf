"""A local server that speaks for a scripted model, and holds a history to the providers' pairing rules."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile

from tests.formats.wire import stream, whole


def _chat_pairs(messages):
    expected = 0
    for place, message in enumerate(messages):
        asked = [call.get("id") for call in message.get("tool_calls") or ()]
        if asked:
            following = takewhile(lambda each: each["role"] == "tool", messages[place + 1 :])
            yield asked, [each["tool_call_id"] for each in following]
        expected += len(asked)
    if sum(message["role"] == "tool" for message in messages) != expected:
        yield [], ["a stray result"]


def _responses_pairs(items):
    waiting = []
    for item in items:
        if item.get("type") == "function_call":
            waiting.append(item["call_id"])
        elif item.get("type") == "function_call_output":
            yield [item["call_id"]] if item["call_id"] in waiting else [], [item["call_id"]]
            waiting = [each for each in waiting if each != item["call_id"]]
    yield waiting, []


def _anthropic_pairs(messages):
    asked = []
    for message in messages:
        blocks = message["content"] if isinstance(message["content"], list) else []
        leading = list(takewhile(lambda block: block["type"] == "tool_result", blocks))
        yield asked, [block["tool_use_id"] for block in leading]
        yield [], [block["tool_use_id"] for block in blocks[len(leading) :] if block["type"] == "tool_result"]
        asked = [block["id"] for block in blocks if block["type"] == "tool_use"]
    yield asked, []


_ROUTES = {
    "/v1/chat/completions": ("openai-chat", "messages", _chat_pairs),
    "/v1/responses": ("openai-responses", "input", _responses_pairs),
    "/v1/messages": ("anthropic", "messages", _anthropic_pairs),
}


def _answer(format, text):
    response = whole(format, [], {"openai-chat": "stop", "anthropic": "end_turn"}.get(format))
    if format == "openai-chat":
        response["choices"][0]["message"] = {"role": "assistant", "content": text}
    elif format == "anthropic":
        response["content"] = [{"type": "text", "text": text}]
    else:
        content = [{"type": "output_text", "text": text}]
        response["output"] = [{"type": "message", "role": "assistant", "content": content}]
    return response


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        format, key, pairs = _ROUTES[self.path]
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        for asked, answered in pairs(request[key]):
            if not all(asked) or sorted(asked) != sorted(answered):
                return self._send(400, json.dumps({"error": {"message": f"{asked} were answered by {answered}"}}))
        self.server.requests.append(request)
        step = self.server.script(request)
        if isinstance(step, str):
            return self._send(200, json.dumps(_answer(format, step)))
        if not request.get("stream"):
            return self._send(200, json.dumps(whole(format, step)))
        events = stream(format, step)[: self.server.cut_at]
        if format == "openai-chat":
            lines = [f"data: {json.dumps(event | {'object': 'chat.completion.chunk'})}\n\n" for event in events]
        else:
            lines = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]
        return self._send(200, "".join(lines), "text/event-stream")

    def _send(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_provider(script):
    """`script(request)` gives the calls to propose, or the final text."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.script, server.requests, server.cut_at = script, [], None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
