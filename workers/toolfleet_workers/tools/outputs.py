"""Encodes a handler's return value as JSON. Encoding must not fail, because the handler has already done its work."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from toolfleet_contracts import Image
from toolfleet_workers.tools.cutting import cut
from toolfleet_workers.tools.masking import MASK, Secrets
from toolfleet_workers.tools.output_json import unwritten_type, write, write_with_secrets

_MASK = MASK.encode()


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
    #: The name of the value's type, if none of the value could be written.
    unwritten: str | None = None
    #: Says what `shown` lacks.
    left_out: str | None = None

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
    elif isinstance(value, list | tuple) and any(issubclass(kind, Image) for kind in set(map(type, value))):
        value = [_extract_image(item, images, kept_bytes) if isinstance(item, Image) else item for item in value]
    data = write(value)
    unwritten = unwritten_type(data)
    if secrets:
        data = write(secrets.mask_output(json.loads(data)))
    unmasked = None
    if for_undo and len(data) <= kept_bytes and _MASK in data:
        with contextlib.suppress(Exception):
            unmasked = write_with_secrets(value).decode()
    if len(data) <= shown_bytes:
        return Output(data.decode(), None, images, unmasked, unwritten)
    shown, is_cut = cut(data, shown_bytes, kept_bytes), len(data) > kept_bytes
    whole = Whole(cut(data, kept_bytes, kept_bytes).text if is_cut else data.decode(), is_cut)
    return Output(shown.text, whole, images, unmasked, unwritten, shown.left_out)


def _extract_image(image: Image, images: list[dict[str, str]], room: int) -> str:
    """Add the image to `images` if it fits, and return the placeholder that replaces it in the output."""
    if len(image.base64) + sum(len(other["base64"]) for other in images) > room:
        return "[an image was left out: too large]"
    images.append(image.model_dump())
    return f"[image {len(images)}]"
