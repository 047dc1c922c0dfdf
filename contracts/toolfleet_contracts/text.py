"""Text that is safe to store and to send to a model, and the digests that identify things."""

import hashlib
import json
import os
import random
import re
from collections.abc import Callable
from typing import Annotated

from pydantic import StringConstraints

#: The id of a tenant, a person or a conversation. A bad one is refused, since cleaning it could make two ids equal.
Label = Annotated[str, StringConstraints(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f]+$")]

#: The name of a fleet, a queue or a limit. These become parts of queue names and keys.
SLUG = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"
Slug = Annotated[str, StringConstraints(pattern=f"^{SLUG}$")]

#: toolfleet's own random generator, so that an application's `random.seed` cannot make its ids repeat.
chance = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=chance.seed)

_HASHER = hashlib.blake2b(digest_size=16)
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]|^\x01(?=[0-9a-f]{8}:)")


def storable(text: str, limit: int | None = None) -> str:
    """Replace NUL, which PostgreSQL refuses, lone surrogates, which UTF-8 cannot carry, and the mark of ciphertext."""
    if limit is not None and len(text) > limit:
        text = text[: limit - 1] + "…"
    return text if text.isprintable() else _UNSTORABLE.sub("\ufffd", text)


def slug(name: str, what: str) -> str:
    if not re.fullmatch(SLUG, name):
        raise ValueError(f"A {what} name is 1 to 64 letters, digits, '_' or '-'; got {name!r}.")
    return name


def random_hex(size: int) -> str:
    """`size` random bytes in hex, for ids. They are predictable, so never use them as a secret.

    `os.urandom` would release the GIL, and a busy worker is slow to get it back.
    """
    return chance.randbytes(size).hex()


def digest(*parts: str) -> str:
    """128 bits that identify a sequence of strings, none of which holds NUL."""
    hasher = _HASHER.copy()
    hasher.update("\x00".join(parts).encode("utf-8", "surrogatepass"))
    return hasher.hexdigest()


def sorted_encoder(allow_nan: bool) -> Callable[[object], str]:
    """Returns what `json.dumps` is with sorted keys and no spaces. Stored digests are of exactly that text.

    `json.dumps` builds its encoder anew for each value, which takes longer than encoding a small one.
    """
    refuse, quote = json.JSONEncoder().default, json.encoder.encode_basestring_ascii
    encode = json.encoder.c_make_encoder(None, refuse, quote, None, ":", ",", True, False, allow_nan)  # type: ignore[attr-defined]
    return lambda value: "".join(encode(value, 0))
