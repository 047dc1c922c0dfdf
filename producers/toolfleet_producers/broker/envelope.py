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
_SHARED_PAYLOADS = 128
_SHARED_CHARACTERS = 256 * 1024


def share(payloads: Sequence[str]) -> Iterator[Sequence[str]]:
    """Split payloads into messages. A large payload travels alone."""
    start = size = 0
    for index, payload in enumerate(payloads):
        if index > start and (index - start == _SHARED_PAYLOADS or size + len(payload) > _SHARED_CHARACTERS):
            yield payloads[start:index]
            start, size = index, 0
        size += len(payload)
    yield payloads[start:]


def fits(payload: str) -> bool:
    return len(payload) * 6 < MAX_MESSAGE_BYTES or len(orjson.dumps(payload)) < MAX_MESSAGE_BYTES


def wrap(task: str, header: Header, payloads: Sequence[str]) -> dict[str, Any]:
    """The arguments of Kombu's `publish`."""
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
