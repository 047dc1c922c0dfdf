"""Computes a call's idempotency key.

The key's digest is still stored after the call's secrets are erased, so a key must not contain a secret.
"""

import json
from functools import reduce
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any

from toolfleet_contracts import arguments
from toolfleet_contracts.codes import Refused
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.masking import Secrets
from toolfleet_workers.tools.signatures import Arguments
from toolfleet_workers.tools.tool import Tool

_NEXT_CHARACTER = {
    ord(character): following
    for run in (digits, ascii_lowercase, ascii_uppercase)
    for character, following in zip(run, run[1:] + run[1], strict=True)
}


class SecretInKey(Exception):
    """A key holds a secret, which could be guessed from the stored key. Use an HMAC of it."""


def identify(tool: Tool[..., Any], ctx: Context, loaded: Arguments, masked: str | None) -> str:
    """Return the call's key, or raise `SecretInKey`. `masked` is the masked arguments, if they have secrets."""
    assert tool.key is not None
    key = tool.key.identify(ctx, loaded.values, loaded.args)
    if masked and (secrets := Secrets.of_call(tool.secrets, loaded.text, masked)).occur_in(key):
        # The secret may be in the key by chance, as part of an id or a hash. To find out, compute the key again with
        # altered secrets, and see whether those appear in it.
        substitutes = {value: value.translate(_NEXT_CHARACTER) for value in secrets.values}
        text = arguments.to_text(_with_substitutes(json.loads(loaded.text), json.loads(masked), substitutes))
        try:
            other = tool.signature.load(text, json.loads(text))
        except Refused:
            raise SecretInKey from None
        other_key = tool.key.identify(ctx, other.values, other.args)
        if any(
            value in key and other_key.count(substitute) > key.count(substitute)
            for value, substitute in substitutes.items()
        ):
            raise SecretInKey
    return key


def _with_substitutes(value: Any, masked: Any, substitutes: dict[str, str]) -> Any:
    """Return the arguments with their secrets replaced, wherever they differ from their masked copy."""
    if value == masked:
        return value
    if isinstance(value, dict):
        masks = masked.values() if isinstance(masked, dict) else [masked] * len(value)
        return {
            name: _with_substitutes(item, mask, substitutes)
            for (name, item), mask in zip(value.items(), masks, strict=False)
        }
    if isinstance(value, list):
        masks = masked if isinstance(masked, list) else [masked] * len(value)
        return [_with_substitutes(item, mask, substitutes) for item, mask in zip(value, masks, strict=False)]
    text = reduce(lambda text, pair: text.replace(*pair), substitutes.items(), str(value))
    return text if isinstance(value, str) else int(text) if type(value) is int else value
