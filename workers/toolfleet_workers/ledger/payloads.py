"""The one place through which arguments, outputs and messages pass on their way into and out of the ledger."""

import binascii
import hashlib
import re
from typing import Protocol

from toolfleet_producers.encryption import Keyring, Undecryptable, missing_key

#: The columns of a call that hold text from a model, a tool or a person. The other payloads are a call's `images`,
#: a turn's `metadata`, the `body` of the tables `outputs`, `pages` and `progress`, and the fields that follow.
CALL_TEXTS = (
    "arguments", "masked", "message", "output", "unmasked", "evidence", "preview", "job", "versions", "earlier_results",
)  # fmt: skip
#: The fields of a call's policy that are made from its arguments.
POLICY_PAYLOADS = frozenset({"spent", "costs", "defaults"})
#: The details of an audit event that a person wrote, if the event says `by` whom.
WORDS = ("reason", "note")

#: Ciphertext starts with this, its key's id and a colon. Other text cannot, since `storable` sees to that.
MARK = "\x01"
_HEAD = re.compile(f"{MARK}([0-9a-f]{{8}}):")
#: Keyed digests start with this, which is no hex digit.
_KEYED = "k"


class Codec(Protocol):
    """How payloads are stored. No query looks inside one. A `place` names a payload's call or turn, and its field."""

    def encode(self, text: str, place: str) -> str: ...
    def decode(self, stored: str, place: str) -> str: ...
    def keyed(self, digest: str) -> str: ...


class PlainCodec:
    """Stores payloads as they are."""

    def encode(self, text: str, place: str) -> str:
        return text

    def decode(self, stored: str, place: str) -> str:
        if head := _HEAD.match(stored):
            raise missing_key(f"The ledger's {place}", head[1])
        return stored

    def keyed(self, digest: str) -> str:
        return digest


PLAIN: Codec = PlainCodec()


class EncryptingCodec:
    """writing: the id of the key to encrypt with.
    has_plain: whether the ledger still has payloads from before it was encrypted.
    digest_key: the ledger's own key for digests. It outlasts every rotation, so that dedupe does.
    """

    def __init__(self, keyring: Keyring, writing: str, has_plain: bool, digest_key: bytes = b"") -> None:
        self._keyring = keyring
        self.writing = writing
        self._head = f"{MARK}{writing}:"
        self._has_plain = has_plain
        self._mac = hashlib.blake2b(key=digest_key, digest_size=16)

    def encode(self, text: str, place: str) -> str:
        data = self._keyring.encrypt(self.writing, text.encode(), place.encode())
        return self._head + binascii.b2a_base64(data, newline=False).decode()

    def decode(self, stored: str, place: str) -> str:
        what = f"The ledger's {place}"
        if not (head := _HEAD.match(stored)):
            if self._has_plain:
                return stored
            raise Undecryptable(f"{what} is not encrypted, so something other than the fleet has written it.")
        try:
            data = binascii.a2b_base64(stored[head.end() :])
        except ValueError:
            data = b""
        return self._keyring.decrypt(head[1], data, place.encode(), what).decode()

    def keyed(self, digest: str) -> str:
        """Returns a MAC of a digest, from which no argument can be guessed. One that is keyed or empty stays."""
        if not digest or digest[0] == _KEYED:
            return digest
        mac = self._mac.copy()
        mac.update(digest.encode())
        return _KEYED + mac.hexdigest()[1:]
