"""Reading a request's body, within a limit and before anything parses it."""

from collections.abc import AsyncGenerator
from typing import Any

from starlette.requests import Request

from toolfleet_workers.server.problems import Refusal


class Received(Request):
    """A request whose body has been read. `json()` returns `parsed`, so FastAPI does not parse the body itself."""

    def __init__(self, request: Request, content: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self.content = content
        self.parsed: Any = None

    async def stream(self) -> AsyncGenerator[bytes, None]:
        yield self.content
        yield b""

    async def json(self) -> Any:
        return self.parsed


async def receive(request: Request, media_type: str, most: int, limit_name: str) -> Received:
    """Read the body. Raises `Refusal` if it is over `most` bytes or has the wrong media type."""
    too_large = Refusal(413, "TOO_LARGE", f"The body is over {most:,} bytes ({limit_name}).")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > most:
            raise too_large
    if content and request.headers.get("content-type", "").partition(";")[0].strip().lower() != media_type:
        raise Refusal(415, "UNSUPPORTED_MEDIA_TYPE", f"Send the body with Content-Type: {media_type}.")
    return Received(request, bytes(content))
