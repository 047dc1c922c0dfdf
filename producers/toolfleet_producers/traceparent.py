"""The W3C's `traceparent` and `tracestate` headers. Passing them on needs no tracing library."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_PARENT = re.compile(r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")
_KEY = r"[a-z][a-z0-9_*/-]{0,255}|[a-z0-9][a-z0-9_*/-]{0,240}@[a-z][a-z0-9_*/-]{0,13}"
_MEMBER = re.compile(rf"({_KEY})=[ -+\--<>-~]{{1,256}}")
_LONGEST_STATE, _MOST_MEMBERS = 512, 32


class TraceParent(NamedTuple):
    """A span in another process."""

    trace_id: str
    span_id: str
    flags: int
    state: str = ""

    @classmethod
    def parse(cls, headers: Mapping[str, str]) -> "TraceParent | None":
        """Returns None if `traceparent` is absent or malformed. A malformed `tracestate` is only left out."""
        found = _PARENT.fullmatch(headers.get("traceparent", "").strip(" \t"))
        if not found or (found[1] == "00" and found[5]):  # only a later version may have more fields
            return None
        return cls(found[2], found[3], int(found[4], 16), _valid_state(headers.get("tracestate", "")))

    @property
    def sampled(self) -> bool:
        return bool(self.flags & 1)

    def headers(self) -> dict[str, str]:
        """The entries for a turn's `trace`."""
        headers = {"trace_id": self.trace_id, "traceparent": f"00-{self.trace_id}-{self.span_id}-{self.flags:02x}"}
        return headers | {"tracestate": self.state} if self.state else headers


def _valid_state(header: str) -> str:
    if not header or len(header) > _LONGEST_STATE:
        return ""
    members = [member for part in header.split(",") if (member := part.strip(" \t"))]
    keys = {found[1] for member in members if (found := _MEMBER.fullmatch(member))}
    return ",".join(members) if len(keys) == len(members) <= _MOST_MEMBERS else ""
