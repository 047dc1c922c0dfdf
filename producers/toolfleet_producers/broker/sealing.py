"""Encrypting whole messages. Each is bound to its queue, and only its key's id and its sender's reply queue show."""

import contextlib
import re
from typing import Any

from toolfleet_contracts.text import SLUG
from toolfleet_producers.broker import envelope
from toolfleet_producers.encryption import VARIABLE, Keyring, Undecryptable, missing_key

_HEAD = re.compile(f"\x01([0-9a-f]{{8}}):({SLUG})?:".encode())


def seal(keyring: Keyring | None, queue: str, reply_to: str | None, message: dict[str, Any]) -> dict[str, Any]:
    """Takes and returns the keyword arguments of Kombu's `publish`."""
    if not keyring or keyring.sends_plain:
        return message
    head = f"\x01{keyring.first}:{reply_to or ''}:".encode()
    body = head + keyring.encrypt(keyring.first, message["body"], head + queue.encode())
    return message | {"body": body, "content_type": "application/data", "content_encoding": "binary"}


def unseal(keyring: Keyring | None, queue: str, body: bytes | str) -> bytes | str:
    if isinstance(body, bytes) and (head := _HEAD.match(body)):
        if not keyring:
            raise missing_key("A message", head[1].decode())
        return keyring.decrypt(head[1].decode(), body[head.end() :], head[0] + queue.encode(), "A message")
    if keyring and not keyring.accepts_plain:
        raise Undecryptable(f"A message is not encrypted, so its sender lacks {VARIABLE}.")
    return body


def sender_of(body: bytes | str) -> str | None:
    """Returns the reply queue that a message names, without decrypting it. Anyone could have written that."""
    if isinstance(body, bytes) and (head := _HEAD.match(body)):
        return head[2].decode() if head[2] else None
    with contextlib.suppress(ValueError, TypeError):
        return envelope.unwrap(body)[0].reply_to
    return None
