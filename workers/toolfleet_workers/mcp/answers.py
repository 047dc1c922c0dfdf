"""A call's result as a host gets it."""

from mcp import types

from toolfleet_contracts import Result
from toolfleet_workers.mcp import REF_KEY, STATUS_KEY


def answer_of(result: Result) -> types.CallToolResult:
    images = [types.ImageContent(data=image.base64, mime_type=image.media_type) for image in result.images]
    answer = types.CallToolResult(content=[types.TextContent(text=result.text()), *images], is_error=result.is_error)
    answer.meta = {REF_KEY: result.ref, STATUS_KEY: result.status.value}
    if isinstance(shown := result.for_model(), dict):
        answer.structured_content = shown
    return answer
