"""Joins the deltas of a streamed message into the message that a whole response would have held."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from toolfleet_contracts.formats.base import Json

#: The fields whose text arrives in pieces. Any other field keeps its last value.
_TEXTS = frozenset(
    {"content", "refusal", "reasoning", "reasoning_content", "reasoning_text", "thinking", "text", "summary"}
)
_TEXTS_WITHIN = {
    "function_call": frozenset({"name", "arguments"}),
    "audio": frozenset({"data", "transcript"}),
    "reasoningContent": frozenset({"text", "signature", "redactedContent"}),
}
#: For each type of block that arrives in pieces, the field that holds its text.
_BLOCK_TEXTS = {"reasoning.text": "text", "reasoning.summary": "summary", "thinking": "thinking", "text": "text"}


def joined(deltas: Iterable[Json], texts: frozenset[str] = _TEXTS) -> Json:
    """A field that only ever came empty stays, as some servers need it back. One that only came as null does not."""
    values: defaultdict[str, list[Any]] = defaultdict(list)
    for delta in deltas:
        for name, value in delta.items():
            if value is not None:
                values[name].append(value)
    return {name: _field(name, pieces, texts) for name, pieces in values.items()}


def _field(name: str, values: list[Any], texts: frozenset[str]) -> Any:
    if not (pieces := [value for value in values if value]):
        return values[-1]
    if all(isinstance(piece, dict) for piece in pieces):
        return joined(pieces, _TEXTS_WITHIN.get(name, _TEXTS))
    if any(isinstance(piece, list) for piece in pieces):  # Mistral sends `content` as blocks, and then as text
        lists = (piece if isinstance(piece, list) else [{"type": "text", "text": piece}] for piece in pieces)
        return _blocks(block for each in lists for block in each)
    return pieces[0][:0].join(pieces) if name in texts and isinstance(pieces[0], str | bytes) else pieces[-1]


def _blocks(pieces: Iterable[Any]) -> list[Any]:
    blocks: list[Any] = []
    latest: dict[object, _Block] = {}
    for piece in pieces:
        index = piece.get("index") if isinstance(piece, dict) else None
        if not isinstance(piece, dict) or piece.get("type") not in _BLOCK_TEXTS:
            blocks.append(piece)
            latest.pop(index, None)
            continue
        if index not in latest or not latest[index].goes_on_in(piece):
            latest[index] = _Block(piece["type"])
            blocks.append(latest[index])
        latest[index].add(piece)
    return [block.whole() if isinstance(block, _Block) else block for block in blocks]


class _Block:
    """A block of text or reasoning. Its signature covers the whole text, so the pieces cannot go back one by one."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._text = _BLOCK_TEXTS[kind]
        self._id: object = None
        self._pieces: list[Json] = []
        self._signature: list[str] = []

    def goes_on_in(self, piece: Json) -> bool:
        if piece["type"] != self._kind or (self._id and piece.get("id") not in (None, "", self._id)):
            return False
        if not self._signature or piece.get("signature") == self._signature[-1]:
            return True
        # After a signature, new text starts a new block. Only an index shows that more of the signature follows.
        return not piece.get(self._text) and (piece.get("index") is not None or not piece.get("signature"))

    def add(self, piece: Json) -> None:
        self._id = self._id or piece.get("id")
        if (signature := piece.get("signature")) and [signature] != self._signature[-1:]:
            if not self._signature and piece.get(self._text) == self.whole().get(self._text):
                piece = piece | {self._text: None}  # the signed piece repeats the whole text
            self._signature.append(signature)
        self._pieces.append(piece)

    def whole(self) -> Json:
        return joined(self._pieces) | ({"signature": "".join(self._signature)} if self._signature else {})
