"""Working out a call's key. Its digest outlives the call's secrets, so it may not hold one."""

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
    """What the tool's key makes of a call. `masked` is its arguments without their secrets, if it has any."""
    assert tool.key is not None
    key = tool.key.identify(ctx, loaded.values, loaded.args)
    if masked and (secrets := Secrets.of_call(tool.secrets, loaded.text, masked)).occur_in(key):
        # It may be there by chance, as in an id or a hash. It is not if another secret would take its place.
        others = {value: value.translate(_NEXT_CHARACTER) for value in secrets.values}
        text = arguments.to_text(_with_others(json.loads(loaded.text), json.loads(masked), others))
        try:
            other = tool.signature.load(text, json.loads(text))
        except Refused:
            raise SecretInKey from None
        other_key = tool.key.identify(ctx, other.values, other.args)
        if any(value in key and other_key.count(its) > key.count(its) for value, its in others.items()):
            raise SecretInKey
    return key


def _with_others(value: Any, masked: Any, others: dict[str, str]) -> Any:
    """The arguments with other secrets, wherever their masked copy differs."""
    if value == masked:
        return value
    if isinstance(value, dict):
        masks = masked.values() if isinstance(masked, dict) else [masked] * len(value)
        return {
            name: _with_others(item, mask, others) for (name, item), mask in zip(value.items(), masks, strict=False)
        }
    if isinstance(value, list):
        masks = masked if isinstance(masked, list) else [masked] * len(value)
        return [_with_others(item, mask, others) for item, mask in zip(value, masks, strict=False)]
    text = reduce(lambda text, pair: text.replace(*pair), others.items(), str(value))
    return text if isinstance(value, str) else int(text) if type(value) is int else value
