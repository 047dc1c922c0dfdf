"""What a fuzz target is, and the checks that several share."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class Skip(Exception):
    """The input is not of the kind that this target takes."""


@dataclass(frozen=True)
class Target:
    #: Raises if the product breaks a promise on this input.
    check: Callable[[Any], None]
    seeds: Callable[[], list]
    #: "json": `check` takes a parsed value. "json text": it takes bytes, mutated as JSON at times. Or "text".
    takes: str = "text"
    #: Its share of the time.
    weight: int = 1

    def encoded_seeds(self):
        return [seed.encode() if isinstance(seed, str) else json.dumps(seed).encode() for seed in self.seeds()]

    def run(self, data):
        """Returns whether the input reached the product."""
        try:
            self.check(self._decoded(data))
        except Skip:
            return False
        return True

    def _decoded(self, data):
        try:
            if self.takes == "json":
                return json.loads(data)
            return data if self.takes == "json text" else data.decode(errors="surrogateescape")
        except (ValueError, RecursionError):
            raise Skip from None


def strict_json(text, **options):
    """The standard library's reading, as a second opinion. It refuses NaN and repeated keys."""

    def members(pairs):
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a repeated key")
        return dict(pairs)

    def constant(name):
        raise ValueError(name)

    return json.loads(text, object_pairs_hook=members, parse_constant=constant, **options)


def sendable(value):
    """As an HTTP client encodes it."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
