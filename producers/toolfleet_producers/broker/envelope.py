"""The Celery message around a batch of opaque payloads.

Bodies bypass Kombu's JSON codec, which gives objects with certain keys a meaning of their own.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from toolfleet_contracts.messages import Header
from toolfleet_contracts.text import random_hex

#: RabbitMQ 4 refuses a message of more than 16 MiB.
MAX_MESSAGE_BYTES = 15 * 1024 * 1024
_MAX_BATCH_PAYLOADS = 128
_MAX_BATCH_CHARACTERS = 256 * 1024


def share(payloads: Sequence[str]) -> Iterator[Sequence[str]]:
    """Split payloads into batches, one for each message. A large payload gets a message of its own."""
    start = size = 0
    for index, payload in enumerate(payloads):
        if index > start and (index - start == _MAX_BATCH_PAYLOADS or size + len(payload) > _MAX_BATCH_CHARACTERS):
            yield payloads[start:index]
            start, size = index, 0
        size += len(payload)
    yield payloads[start:]


def fits(payload: str) -> bool:
    """Whether a payload fits in a message. JSON takes at most 6 bytes a character, so most need no encoding here."""
    return len(payload) * 6 < MAX_MESSAGE_BYTES or len(orjson.dumps(payload)) < MAX_MESSAGE_BYTES


def wrap(task: str, header: Header, payloads: Sequence[str]) -> dict[str, Any]:
    """The keyword arguments for Kombu's `publish` that send these payloads as one message."""
    return {
        "body": orjson.dumps([payloads, header.model_dump(), {}]),
        "content_type": "application/json",
        "content_encoding": "utf-8",
        "headers": {
            "lang": "py",
            "task": task,
            "id": random_hex(16),
            "argsrepr": "",
            "kwargsrepr": "",
        },
    }


def unwrap(body: bytes | str) -> tuple[Header, list[str]]:
    """Raises ValueError for anything that `wrap` did not make."""
    match orjson.loads(body):
        case [list(payloads), dict(header), _] if all(isinstance(payload, str) for payload in payloads):
            return Header.model_validate(header), payloads
    raise ValueError("not a list of payloads with a header")
