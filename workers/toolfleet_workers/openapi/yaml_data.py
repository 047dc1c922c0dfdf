"""YAML as the JSON data that OpenAPI means by it.

PyYAML's own loaders follow YAML 1.1, where `no` is false, `2024-01-31` a date and `12:30` the number 750. So the data
is built here from its parser's events, which is also several times faster. An alias shares its anchor's object.
"""

import re
from typing import Any

import yaml

_WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
#: Digits after a leading zero stay text, as a postal code should.
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]+)?")
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")
_MAX_DEPTH = 500
_MAX_MERGED_KEYS = 1_000_000
_MERGE = object()


def parse(data: bytes) -> Any:
    """Raises `yaml.YAMLError` for what is not one YAML document."""
    try:
        return _build(yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except yaml.reader.ReaderError as error:
        raise yaml.YAMLError(f"it is not UTF-8 text, or has a control character, at byte {error.position}") from None


def _build(events: Any) -> Any:
    documents: list[Any] = []
    anchors: dict[str, Any] = {}
    # A mapping is collected as a list of its keys and values in turn, and filled when it ends.
    items, mapping = documents, None
    outer: list[tuple[list[Any], dict[str, Any] | None]] = []
    merged = 0
    for event in events:
        kind, value = type(event), None
        is_key = mapping is not None and len(items) % 2 == 0
        if kind is yaml.ScalarEvent:
            value = event.value
            if not event.style and event.tag not in _TEXT_TAGS:
                value = (_MERGE if value == "<<" else value) if is_key else _plain(value)
            items.append(value)
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            if is_key or len(outer) > _MAX_DEPTH:
                raise _fault("a key is not text" if is_key else "it is nested too deeply", event)
            items.append(value := {} if kind is yaml.MappingStartEvent else [])
            outer.append((items, mapping))
            items, mapping = ([], value) if isinstance(value, dict) else (value, None)
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            if mapping is not None and (merged := merged + _fill(mapping, items, event)) > _MAX_MERGED_KEYS:
                raise _fault("its merge keys copy too much", event)
            items, mapping = outer.pop()
            continue
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors or (is_key and isinstance(anchors[event.anchor], dict | list)):
                raise _fault(f"the alias *{event.anchor} names nothing that fits here", event)
            items.append(str(anchors[event.anchor]) if is_key else anchors[event.anchor])
            continue
        else:
            continue
        if event.anchor:
            anchors[event.anchor] = value
    documents = [each for each in documents if each is not None]
    if len(documents) > 1:
        raise yaml.YAMLError("it holds several documents")
    return documents[0] if documents else None


def _plain(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if number := _NUMBER.fullmatch(text):
        return float(text) if number.lastindex else int(text)
    return text


def _fill(mapping: dict[str, Any], items: list[Any], event: Any) -> int:
    """Returns how many keys `<<` has copied."""
    mapping.update(zip(items[::2], items[1::2], strict=True))
    if _MERGE not in mapping:
        return 0
    merged = mapping.pop(_MERGE)
    sources = merged if isinstance(merged, list) else [merged]
    if not all(isinstance(source, dict) for source in sources):
        raise _fault("<< needs a mapping", event)
    for source in sources:
        mapping.update({key: value for key, value in source.items() if key not in mapping})
    return sum(map(len, sources))


def _fault(what: str, event: Any) -> yaml.YAMLError:
    return yaml.YAMLError(f"{what}, at line {event.start_mark.line + 1}")
