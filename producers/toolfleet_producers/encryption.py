"""The keys of `TOOLFLEET_ENCRYPTION_KEYS`, and authenticated encryption with them.

The cipher is AES-256-GCM-SIV (RFC 8452). Unlike plain GCM, it stays safe when one key encrypts billions of values with
random nonces, as a busy fleet does within weeks.
"""

import base64
import re
import secrets
from functools import lru_cache

from toolfleet_contracts import ConfigurationError
from toolfleet_contracts.text import chance

VARIABLE = "TOOLFLEET_ENCRYPTION_KEYS"
#: Listed among the keys, it lets unencrypted messages in. Listed first, it has messages sent unencrypted.
PLAIN = "plain"

_PREFIX = "tfk_"
_KEY = re.compile(f"{_PREFIX}[A-Za-z0-9_-]{{43}}")
_NONCE = 12


class Undecryptable(ConfigurationError):
    """Something is under a key that this process lacks, has been altered, or should have been encrypted."""


def new_key() -> str:
    return _PREFIX + secrets.token_urlsafe(32)


def missing_key(what: str, key_id: str) -> Undecryptable:
    return Undecryptable(f"{what} is encrypted with the key {key_id}, which {VARIABLE} does not list.")


class Keyring:
    """listed: keys, separated by commas or white space."""

    def __init__(self, listed: str) -> None:
        try:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
            from cryptography.hazmat.primitives.hashes import SHA256
            from cryptography.hazmat.primitives.kdf.hkdf import HKDF
        except ImportError:
            raise ConfigurationError(
                f'{VARIABLE} needs an extra. In your clone of toolfleet, run: pip install ".[encryption]"'
            ) from None
        self._invalid = InvalidTag
        self._ciphers: dict[str, AESGCMSIV] = {}
        entries = listed.replace(",", " ").split()
        for number, entry in enumerate(entries, 1):
            if _KEY.fullmatch(entry):
                secret = base64.urlsafe_b64decode(entry.removeprefix(_PREFIX) + "=")
                key_id = HKDF(SHA256(), 4, None, b"toolfleet key id").derive(secret).hex()
                self._ciphers[key_id] = AESGCMSIV(HKDF(SHA256(), 32, None, b"toolfleet payloads").derive(secret))
            elif entry != PLAIN:
                raise ConfigurationError(f"Entry {number} of {VARIABLE} is not a key from `toolfleet keys new`.")
        if not self._ciphers:
            raise ConfigurationError(f"{VARIABLE} lists no key. `toolfleet keys new` prints one.")
        #: An id names a key in messages and in the ledger. It is not secret.
        self.ids = list(self._ciphers)
        self.first = self.ids[0]
        self.accepts_plain, self.sends_plain = PLAIN in entries, entries[0] == PLAIN

    def encrypt(self, key_id: str, data: bytes, place: bytes) -> bytes:
        """`place` says where the result belongs. It cannot be decrypted for any other place."""
        nonce = chance.randbytes(_NONCE)  # a nonce need not be secret, and `os.urandom` would release the GIL
        return nonce + self._ciphers[key_id].encrypt(nonce, data, place)

    def decrypt(self, key_id: str, data: bytes, place: bytes, what: str) -> bytes:
        """`what` names the data in an error's message."""
        if not (cipher := self._ciphers.get(key_id)):
            raise missing_key(what, key_id)
        try:
            return cipher.decrypt(data[:_NONCE], data[_NONCE:], place)
        except (self._invalid, ValueError):
            raise Undecryptable(f"{what} has been altered, or moved from another place.") from None


@lru_cache(maxsize=4)
def keyring_of(listed: str) -> Keyring:
    return Keyring(listed)
