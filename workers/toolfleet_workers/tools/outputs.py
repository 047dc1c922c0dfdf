"""Encodes a handler's return value as JSON. Encoding must not fail, because the handler has already done its work."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_json

from toolfleet_contracts import Image
from toolfleet_contracts.arguments import SECRET_TYPES
from toolfleet_contracts.input_limits import size_of
from toolfleet_contracts.text import storable
from toolfleet_workers.tools.lazy import is_iterator
from toolfleet_workers.tools.masking import MASK, Secrets

_MAX_DEPTH = 100
#: Python refuses to read a JSON integer of about twice this many digits.
_DIGITS = 2000


class Whole(NamedTuple):
    """The ledger's copy of an output that is too long to show a model.

    `cut` says whether this copy is truncated too.
    """

    body: str
    cut: bool


class Output(NamedTuple):
    #: JSON text that is short enough to show a model.
    shown: str
    #: The longer copy for the ledger, present only if `shown` was truncated.
    whole: Whole | None = None
    images: Sequence[dict[str, str]] = ()
    #: The output with its secrets revealed, for the tool's `undo` hook. It is None unless something was masked.
    unmasked: str | None = None

    @property
    def size(self) -> int:
        size = len(self.whole.body if self.whole else self.shown)
        for image in self.images:
            size += len(image["base64"])
        return size


def encode(value: Any, secrets: Secrets, shown_bytes: int, kept_bytes: int, for_undo: bool = False) -> Output:
    """Encode a return value, with its images split off and its secrets masked.

    The model is shown at most `shown_bytes` of it, and the ledger keeps at most `kept_bytes`.
    """
    images: list[dict[str, str]] = []
    if isinstance(value, Image):
        value = _extract_image(value, images, kept_bytes)
    elif isinstance(value, list | tuple):
        value = [_extract_image(item, images, kept_bytes) if isinstance(item, Image) else item for item in value]
    text = _to_json(value)
    if secrets:
        text = _to_json(secrets.mask_output(json.loads(text)))
    unmasked = None
    if for_undo and MASK in text and size_of(text) <= kept_bytes:
        with contextlib.suppress(Exception):
            unmasked = _dump(_repaired(value, (), reveal=True))
    if size_of(text) <= shown_bytes:
        return Output(text, None, images, unmasked)
    whole = Whole(text, False) if size_of(text) <= kept_bytes else Whole(beginning(text, kept_bytes), True)
    return Output(beginning(text, shown_bytes), whole, images, unmasked)


def beginning(json_text: str, size: int) -> str:
    """A JSON string of at most `size` bytes that holds the start of the value."""
    text = json.loads(json_text) if json_text.startswith('"') else json_text
    length = min(len(text), size)
    while (excess := len(cut := to_json(text[:length]))) > size and length:
        length = min(length - 1, length * size // excess)
    return cut.decode()


def only_names(output: Output, value: object) -> bool:
    """Whether the output is just a note of the value's type."""
    return output.shown == _dump(_unserialisable(value))


def _extract_image(image: Image, images: list[dict[str, str]], room: int) -> str:
    """Add the image to `images` if it fits, and return the placeholder that replaces it in the output."""
    if len(image.base64) + sum(len(other["base64"]) for other in images) > room:
        return "[an image was left out: too large]"
    images.append(image.model_dump())
    return f"[image {len(images)}]"


def _unserialisable(value: object) -> str:
    # The repr is not used, because it could contain secrets.
    return f"[a {type(value).__name__} that cannot be shown]"


def _dump(value: Any) -> str:
    return to_json(value, inf_nan_mode="strings", bytes_mode="base64", fallback=_unserialisable).decode()


def _to_json(value: Any) -> str:
    try:
        text = _dump(value)
        if len(text) > _DIGITS and any(text[at : at + _DIGITS].isdigit() for at in range(0, len(text), _DIGITS)):
            json.loads(text)
        return text
    except Exception:
        try:
            return _dump(_repaired(value, ()))
        except Exception:
            return _dump(_unserialisable(value))


def _repaired(value: Any, parents: tuple[int, ...], reveal: bool = False) -> Any:
    """Return a copy of the value that can be serialised.

    It replaces lone surrogates, cycles, very deep nesting, huge integers and iterators. With `reveal`, pydantic's
    secret types are replaced by their values.
    """
    if id(value) in parents or len(parents) > _MAX_DEPTH or is_iterator(value):
        return _unserialisable(value)
    if isinstance(value, int) and value.bit_length() > 4 * _DIGITS:
        return _dump(value)
    parents = (*parents, id(value))
    if reveal and isinstance(value, SECRET_TYPES):
        value = value.get_secret_value()
    if isinstance(value, BaseModel):
        value = value.model_dump(by_alias=True)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {storable(str(name)): _repaired(item, parents, reveal) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_repaired(item, parents, reveal) for item in value]
    return storable(value) if isinstance(value, str) else value
