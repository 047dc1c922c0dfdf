"""Filling a path's placeholders so that no value leaves its segment.

Escaping is not enough. Clients and servers resolve `..`, and many servers decode `%2F` before they route a request, or
route it in any case.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from urllib.parse import quote, unquote

from toolfleet_workers.openapi.operations import PLACEHOLDER, Operation

_LITERAL = "/%:@!$&'()*+,;=?"


class Paths:
    def __init__(self, operations: Iterable[Operation]) -> None:
        #: The templates' segments, by their method and their number.
        self._templates: dict[tuple[str, int], list[list[str]]] = {}
        for operation in operations:
            segments = _segments(operation.path)
            self._templates.setdefault((operation.method, len(segments)), []).append(segments)

    def filled(self, operation: Operation, values: Mapping[str, str]) -> str:
        """Returns the path, with any query that the document has written into it. `values` are escaped already.

        Raises `ValueError` if they would make it the path of something else.
        """
        pieces = PLACEHOLDER.split(operation.path.partition("#")[0])
        path = "".join(values[piece] if n % 2 else quote(piece, _LITERAL) for n, piece in enumerate(pieces))
        if not values:
            return path
        for name, value in values.items():
            if not (decoded := unquote(value)).strip("/\\ ") or re.search(r"[\x00-\x1f\x7f]", decoded):
                raise ValueError(f"{name!r} is part of a path, so it cannot be empty or have a control character")
        # Some proxies decode a path once more, and Java's servers drop what follows a semicolon.
        bare = unquote(path.partition("?")[0])
        if any(part.partition(";")[0].strip() in (".", "..") for part in re.split(r"[/\\]", unquote(bare))):
            raise ValueError("a value in the path cannot be '.' or '..', or have one between slashes")
        own, routed = _segments(operation.path), list(filter(None, re.split(r"[/\\]", bare.lower())))
        for other in self._templates.get((operation.method, len(routed)), ()):
            is_preferred = len(other) != len(own) or _literal_lengths(other) > _literal_lengths(own)
            if is_preferred and all(map(_fits, other, routed)):
                raise ValueError("these values would make the path that of another operation")
        return path


def _segments(template: str) -> list[str]:
    return list(filter(None, re.split("[?#]", template.lower())[0].split("/")))


def _literal_lengths(segments: list[str]) -> list[int]:
    """Of two templates that fit a path, a router takes the one that is concrete sooner."""
    return [len(PLACEHOLDER.sub("", segment)) for segment in segments]


def _fits(template: str, segment: str) -> bool:
    return template == segment if "{" not in template else bool(_pattern(template).fullmatch(segment))


@lru_cache(maxsize=4096)
def _pattern(template: str) -> re.Pattern[str]:
    """Each placeholder but the last takes the first match for good, so that a long value cannot make this backtrack."""
    first, *between, last = map(re.escape, [*PLACEHOLDER.split(template)[::2], *[""] * ("}" not in template)])
    return re.compile(first + "".join(f"(?>.+?{each})" for each in between) + f".+{last}", re.DOTALL)
