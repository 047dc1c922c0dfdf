"""An operation's request body: which of its media types is used, and how the argument `body` is written in it."""

import base64
import mimetypes
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote

from toolfleet_workers.openapi import styles
from toolfleet_workers.openapi.document import Json, Unusable, flag, mapping, text
from toolfleet_workers.openapi.keywords import LONGEST_DESCRIPTION, types_of
from toolfleet_workers.openapi.schemas import Node, Schemas
from toolfleet_workers.openapi.signature import Argument

Kind = Literal["json", "form", "multipart", "raw"]

_PREFERRED: tuple[Kind, ...] = ("json", "form", "multipart", "raw")
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(;[ -~]*)?", re.ASCII)
_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)?(?:;name=([^;,]*))?;base64,", re.ASCII)
_ABOUT_FILES = "Give a file as its text, or as data:<media type>;name=<file name>;base64,<data>."
_STRING: Json = {"type": "string"}
_OBJECT: Json = {"type": "object"}


@dataclass(frozen=True, slots=True)
class Body:
    kind: Kind
    media_type: str
    argument: Argument
    #: The document's rules for single fields of a form.
    encoding: Json
    #: The fields that are files. For a raw body, it has "" if that is a file.
    files: frozenset[str]

    def written(self, value: Any) -> tuple[dict[str, str], dict[str, Any]]:
        """Returns the request's headers and its keyword arguments. Raises `ValueError` if the value cannot be sent."""
        media_type = self.media_type
        if self.kind == "json":
            content = styles.as_json(value).encode()
        elif self.kind == "raw":
            content, given_type, _ = _file(value) if self.files else (styles.as_text(value).encode(), None, None)
            media_type = media_type or given_type or "application/octet-stream"
        elif not isinstance(value, dict):
            raise ValueError("the body is a form, so it must be an object")
        elif self.kind == "form":
            content = styles.encoded([pair for field in value.items() for pair in self._pairs(*field)]).encode()
        elif parts := [(name, part) for name, each in value.items() for part in self._parts(name, each)]:
            return {}, {"files": parts}
        else:  # httpx writes no body for a form without parts
            media_type, content = "multipart/form-data; boundary=empty", b"--empty--\r\n"
        return {"Content-Type": media_type}, {"content": content}

    def _pairs(self, name: str, value: Any) -> list[tuple[str, str]]:
        rules = mapping(self.encoding.get(name))
        if "style" in rules or "explode" in rules:
            style = text(rules.get("style")) or "form"
            return styles.pairs(name, value, style, flag(rules.get("explode", style == "form")))
        if value is not None and (isinstance(value, dict) or "json" in text(rules.get("contentType"))):
            value = styles.as_json(value)
        return styles.pairs(name, value, "form", explode=True)

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str | None, bytes, str | None]]:
        declared = _concrete(text(mapping(self.encoding.get(name)).get("contentType")).partition(",")[0])
        is_json = "json" in declared and name not in self.files
        for item in value if isinstance(value, list) and not is_json else [value]:
            if item is None:
                continue
            if name in self.files and isinstance(item, str):
                content, given_type, file_name = _file(item)
                media_type = given_type or declared or "application/octet-stream"
                extension = (given_type or declared) and mimetypes.guess_extension(media_type)
                yield file_name or f"{name}{extension or ''}", content, media_type
            elif is_json or isinstance(item, dict | list):
                yield None, styles.as_json(item).encode(), declared or "application/json"
            else:
                yield None, styles.as_text(item).encode(), declared or None


def body_of(request_body: Json, schemas: Schemas) -> Body | None:
    """Raises `Unusable` if it has no media type that can be written."""
    offered = [(text(name), mapping(each)) for name, each in mapping(request_body.get("content")).items()]
    offered.sort(key=lambda each: (_PREFERRED.index(_kind(each[0])), each[0] != "application/json"))
    for name, media in offered:
        kind, media_type = _kind(name), _concrete(name)
        node = schemas.of(media.get("schema") or {"json": {}, "raw": _STRING}.get(kind, _OBJECT))
        types = {each for form in node.forms() for each in types_of(form.keywords)}
        is_file = any(map(_is_file, node.forms()))
        if (kind == "json" and is_file and not media_type) or (kind == "form" and types == {"string"}):
            kind = "raw"
        if kind == "raw" and types & {"object", "array"} and "string" not in types:
            continue
        if kind == "raw":
            node = node if "string" in types else schemas.of(_STRING)
            is_text = name.startswith("text/") or re.search("xml|yaml|json|form|graphql|sql", name)
            files = frozenset([""] if is_file or not is_text else ())
        else:
            fields = [field for form in node.forms() for field in form.properties.items() if kind == "multipart"]
            files = frozenset(key for key, each in fields if any(map(_is_file, each.forms(with_members=True))))
        notes = [f"Sent as {name}." if kind == "raw" else "", _ABOUT_FILES if files else ""]
        described = text(request_body.get("description"), LONGEST_DESCRIPTION)
        description = " ".join(filter(None, [described, *notes]))
        argument = Argument(node, flag(request_body.get("required")), description)
        media_type = media_type or ("application/json" if kind == "json" else "")
        return Body(kind, media_type, argument, mapping(media.get("encoding")), files)
    if offered:
        raise Unusable(f"its body is {' or '.join(name for name, _ in offered)}, which cannot be written from JSON")
    return None


def _kind(media_type: str) -> Kind:
    bare = media_type.partition(";")[0].strip().lower()
    if bare.endswith(("/json", "+json")) or bare in ("*/*", "application/*"):
        return "json"
    return (
        "form" if bare.endswith("/x-www-form-urlencoded") else "multipart" if bare == "multipart/form-data" else "raw"
    )


def _concrete(media_type: str) -> str:
    """The media type, or "" for a range such as `image/*`."""
    return media_type if _MEDIA_TYPE.fullmatch(media_type) else ""


def _is_file(node: Node) -> bool:
    keywords = node.keywords
    return keywords.get("format") == "binary" or ("contentMediaType" in keywords and "contentEncoding" not in keywords)


def _file(value: Any) -> tuple[bytes, str | None, str | None]:
    """A file's content, and its media type and name if a data URL gives them."""
    given = styles.as_text(value)
    if not (url := _DATA_URL.match(given)):
        return given.encode(), None, None
    try:
        content = base64.b64decode(given[url.end() :], validate=True)
    except ValueError:
        raise ValueError("a file's data is not valid base64") from None
    return content, url[1], re.sub(r"[\x00-\x1f/\\]|^\.+", "_", unquote(url[2] or ""))
