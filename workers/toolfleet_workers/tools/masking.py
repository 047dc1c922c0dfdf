"""Keeping secret fields out of what people and models see."""

import json
from collections.abc import Iterator, Set
from typing import Any

MASK = "**********"


def masked(value: Any, secrets: Set[str]) -> Any:
    """A copy of plain JSON with the named fields hidden, at any depth."""
    if isinstance(value, dict):
        return {name: MASK if name in secrets else masked(item, secrets) for name, item in value.items()}
    return [masked(item, secrets) for item in value] if isinstance(value, list) else value


def scrubbed(text: str, arguments: Any, secrets: Set[str]) -> str:
    """`text` without the secret values among the arguments, for a message that may quote them."""
    for secret in sorted(set(_secret_values(arguments, secrets, False)), key=len, reverse=True):
        text = text.replace(secret, MASK).replace(json.dumps(secret, ensure_ascii=False)[1:-1], MASK)
    return text


def _secret_values(value: Any, secrets: Set[str], hidden: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _secret_values(item, secrets, hidden or name in secrets)
    elif isinstance(value, list):
        for item in value:
            yield from _secret_values(item, secrets, hidden)
    elif hidden and not isinstance(value, bool | None) and len(str(value)) >= 3:
        yield str(value)
