"""An upstream's answer: its body read within a bound, and turned into what the model is shown."""

import contextlib
import json
import re
import zlib
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import httpx

from toolfleet_contracts import Image
from toolfleet_workers.tools.masking import MASK, Secrets

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_REQUEST_IDS = [re.compile(name) for name in (r"request-?id$", r"debug-id$", r"(correlation|trace)-?id$")]
#: What an answer without a body is shown by.
_TELLING_HEADERS = ("location", "etag", "last-modified")
_LONGEST_REASON = 1500
_MARKUP = re.compile(r"<(script|style)\b.*?(?:</\1>|$)|<[^<>]*>", re.DOTALL | re.IGNORECASE)


class Unread(StrEnum):
    """Why an answer has no body."""

    TOO_LARGE = "it is too large"
    BROKEN = "it did not arrive whole"
    UNDECODABLE = "its compression cannot be read"


class BodyReader:
    """Collects a body, and stops at `max_bytes`. httpx would inflate a compressed chunk whole, whatever its size."""

    def __init__(self, response: httpx.Response, max_bytes: int) -> None:
        self.data = bytearray()
        self.unread: Unread | None = None
        self._max_bytes, self._received = max_bytes, 0
        # A mock transport or an event hook may have read the response, and has then decoded it too.
        encoding = "" if response.is_stream_consumed else response.headers.get("content-encoding", "").lower()
        self._is_compressed = encoding in ("gzip", "x-gzip", "deflate", "br", "zstd") or "," in encoding
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def take(self, chunk: bytes) -> bool:
        """Returns whether to read on."""
        self._received += len(chunk)
        if not self._is_compressed:
            self.data += chunk
        try:
            while self._is_compressed and chunk and len(self.data) <= self._max_bytes:
                if self._inflater.eof:  # gzip allows several members in a row
                    self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
                self.data += self._inflater.decompress(chunk, self._max_bytes + 1 - len(self.data))
                chunk = self._inflater.unused_data
        except zlib.error:
            self.unread = Unread.UNDECODABLE
        if max(len(self.data), self._received) > self._max_bytes:
            self.unread = Unread.TOO_LARGE
        return self.unread is None

    def finish(self) -> None:
        if self._is_compressed and self._received and not self._inflater.eof:
            self.unread = self.unread or Unread.BROKEN


@dataclass(frozen=True, slots=True, repr=False)
class Answer:
    #: Its status, headers and request. Its stream is closed.
    response: httpx.Response
    body: bytes
    unread: Unread | None
    #: The request's credentials, which are masked in all that is taken from the answer.
    secrets: Secrets

    @property
    def status(self) -> int:
        return self.response.status_code

    @property
    def request_id(self) -> str | None:
        headers, sent = self.response.headers, self.response.request.headers
        ids = [(name, value) for pattern in _REQUEST_IDS for name, value in headers.items() if pattern.search(name)]
        ids.sort(key=lambda each: sent.get(each[0]) == each[1])  # an echo of the request's own id comes last
        return self.secrets.safe_text(ids[0][1], 256) if ids else None

    def output(self) -> Any:
        """The body as JSON data, text, an image or bytes. Without a body, an object with the status."""
        if self.unread:
            return self.summary(note=f"The request succeeded, but its response is left out: {self.unread}.")
        content = self.content()
        return self.summary() if content is None else content

    def summary(self, **more: Any) -> dict[str, Any]:
        headers, is_head = self.response.headers, self.response.request.method == "HEAD"
        names = (*_TELLING_HEADERS, *(("content-type", "content-length") if is_head else ()))
        told = {name: self.secrets.safe_text(headers[name], None) for name in names if name in headers}
        return {"status": self.status, **told, **{name: value for name, value in more.items() if value is not None}}

    def content(self) -> Any:
        if self.unread or not self.body.strip():
            return None
        if (media_type := self._media_type) in _IMAGES:
            return Image.from_bytes(self.body, media_type)
        if (text := self._text()) is None:
            body = self.body
            for value in self.secrets.values:
                body = body.replace(value.encode(), MASK.encode())
            return body
        if "json" in media_type or text.lstrip().startswith(("{", "[")):
            with contextlib.suppress(ValueError, RecursionError):
                data = json.loads(text)
                # An escape can hide a credential from a search of the text.
                may_quote = self.secrets and ("\\" in text or self.secrets.occur_in(text))
                return self.secrets.mask(data) if may_quote else data
        return self.secrets.safe_text(text, None)

    def reason(self) -> str:
        """The status, and what the upstream says about it, on one line."""
        content = self.content()
        if isinstance(content, str):
            text = _MARKUP.sub(" ", content) if "html" in self._media_type else content
        else:
            text = json.dumps(content, ensure_ascii=False) if isinstance(content, dict | list) else ""
        text = " ".join(text.split())
        status = f"{self.status} {httpx.codes.get_reason_phrase(self.status)}".strip()
        return f"{status}: {text[:_LONGEST_REASON]}{'…' * (len(text) > _LONGEST_REASON)}" if text else f"{status}."

    @property
    def _media_type(self) -> str:
        return str(self.response.headers.get("content-type", "")).partition(";")[0].strip().lower()

    def _text(self) -> str | None:
        """The body as text, or None if it is binary."""
        for charset in (self.response.charset_encoding, "utf-8"):
            with contextlib.suppress(ValueError, LookupError):
                if charset and "\0" not in (text := self.body.decode(charset)):
                    return text.removeprefix("\ufeff")
        is_text = self._media_type.startswith("text/") or self._media_type.endswith(("json", "xml"))
        return self.body.decode(errors="replace") if is_text else None
