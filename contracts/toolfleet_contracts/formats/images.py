"""Keeps images that a provider would refuse out of the results, and tells the model which those were."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from toolfleet_contracts.input_limits import MIB
from toolfleet_contracts.results import Image, Result

_MAGIC = re.compile(rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)", re.DOTALL)
#: The JPEG markers that start a frame, whose header gives the size.
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


@dataclass(frozen=True, slots=True)
class ImageLimits:
    #: The length of one image in base64.
    size: int = 20 * MIB
    #: The pixels of its longer side.
    side: int | None = None
    count: int = 500
    #: A lower limit on the side, which applies if there are more than 20 images.
    side_of_many: int | None = None
    #: Whether the data must begin as an image file does.
    known_only: bool = False


ANTHROPIC = ImageLimits(size=5 * MIB, side=8000, count=100, side_of_many=2000)
BEDROCK = ImageLimits(size=5_000_000, side=8000, count=20)


def within_limits(results: Sequence[Result], limits: ImageLimits) -> list[Result]:
    many = sum(len(result.images) for result in results) > 20
    side, room, fitted = (many and limits.side_of_many) or limits.side, limits.count, []
    for result in results:
        kept, notes = [], []
        for number, image in enumerate(result.images, 1):
            checked = _checked(image, limits, side) if room else f"the provider takes {limits.count} images at most"
            if isinstance(checked, str):
                notes.append(f"Image {number} was left out: {checked}.")
            else:
                kept.append(checked)
                room -= 1
        message = " ".join(filter(None, [result.message, *notes])) or None
        fitted.append(
            result.model_copy(update={"images": tuple(kept), "message": message}) if result.images else result
        )
    return fitted


def _checked(image: Image, limits: ImageLimits, side: int | None) -> Image | str:
    """The image under the media type that its data has, or the reason to leave it out."""
    if len(image.base64) > limits.size:
        return f"it is larger than the provider's limit of {limits.size * 3 // 4:,} bytes"
    try:
        data = image.data
    except ValueError:
        data = b""
    if not (magic := _MAGIC.match(data)):
        return image if data and not limits.known_only else "its data is not an image"
    if side and _longer_side(str(magic.lastgroup), data) > side:
        return f"it is wider or taller than the provider's limit of {side} pixels"
    return Image.from_bytes(data, f"image/{magic.lastgroup}")


def _longer_side(kind: str, data: bytes) -> int:
    """From the file's header, or 0 if that cannot be read."""
    try:
        return max(_sides(kind, data))
    except (struct.error, IndexError):
        return 0


def _sides(kind: str, data: bytes) -> tuple[int, ...]:
    if kind == "png":
        return struct.unpack_from(">II", data, 16) if data[12:16] == b"IHDR" else (0,)
    if kind == "gif":
        return struct.unpack_from("<HH", data, 6)
    if kind == "jpeg":
        at = 2
        while data[at] == 0xFF and data[at + 1] not in _FRAMES:
            at += 1 if data[at + 1] == 0xFF else 2 + struct.unpack_from(">H", data, at + 2)[0]
        return struct.unpack_from(">HH", data, at + 5) if data[at] == 0xFF else (0,)
    if data[12:16] == b"VP8X":
        return tuple(1 + int.from_bytes(data[at : at + 3], "little") for at in (24, 27))
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    return tuple(side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
