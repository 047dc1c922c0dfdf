"""The one place through which arguments, outputs and messages pass on their way into and out of the ledger."""

from typing import Protocol

#: The columns of a call that hold text from a model, a tool or a person. The other payloads are a call's `images`,
#: a turn's `metadata`, and the `body` of the tables `outputs`, `pages` and `progress`.
CALL_TEXTS = ("arguments", "masked", "message", "output", "unmasked", "evidence", "preview", "job", "versions")


class Codec(Protocol):
    """Changes how payloads are stored, for instance by encrypting them. No query looks inside a payload."""

    def encode(self, text: str) -> str: ...
    def decode(self, stored: str) -> str: ...


class PlainCodec:
    """Stores payloads as they are."""

    def encode(self, text: str) -> str:
        return text

    def decode(self, stored: str) -> str:
        return stored


PLAIN: Codec = PlainCodec()
