"""An operation's request body: which of its media types is used, and how the argument `body` is written in it."""

import base64
import mimetypes
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from typing import Any, Literal
from urllib.parse import unquote

from toolfleet_workers.openapi import styles
from toolfleet_workers.openapi.document import Json, Unusable, flag, mapping, text
from toolfleet_workers.openapi.field_names import METHOD_FIELD, check_spelling, exploded_keys, is_taken
from toolfleet_workers.openapi.keywords import LONGEST_DESCRIPTION, types_of
from toolfleet_workers.openapi.schemas import Node, Schemas
from toolfleet_workers.openapi.signature import Argument

Kind = Literal["json", "form", "multipart", "raw"]

_PREFERRED: tuple[Kind, ...] = ("json", "form", "multipart", "raw")
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(;[ -~]*)?", re.ASCII)
_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)?(?:;name=([^;,]*))?;base64,", re.ASCII)
_ABOUT_FILES = "Give a file as its text, or as data:<media type>;name=<file name>;base64,<data>."
_JSON = "application/json"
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
    #: The body to write instead when a value has a file, which this media type cannot carry.
    for_files: "Body | None" = None

    def written(self, value: Any, taken: Set[str]) -> tuple[dict[str, str], dict[str, Any]]:
        """Returns the request's headers and its keyword arguments. Raises `ValueError` if the value cannot be sent.

        taken: the names of the request's parameters, in lower case.
        """
        if self.for_files and isinstance(value, dict) and any(value.get(name) for name in self.for_files.files):
            return self.for_files.written(value, taken)
        check_spelling(self.argument.node, value)
        if isinstance(value, dict):
            self._check_keys(value, taken)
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

    def _check_keys(self, value: dict[str, Any], taken: Set[str]) -> None:
        """Many servers read a form and the query as one set of names, in which the last value wins."""
        declared = {name for form in self.argument.node.forms() for name in form.properties}
        if METHOD_FIELD in value and METHOD_FIELD not in declared:
            raise ValueError(f"the body cannot have the field {METHOD_FIELD!r}")
        if self.kind not in ("form", "multipart"):
            return
        reserved, given = {*taken, *map(str.lower, declared)}, set(map(str.lower, value))
        for name, each in value.items():
            exploded = exploded_keys(name, self._pairs(name, each)) if self.kind == "form" else []
            is_part_of_another = "[" in name and name.partition("[")[0].lower() in given
            if (name not in declared and (is_part_of_another or is_taken(name, reserved))) or any(
                is_taken(key, reserved) or is_taken(key, given) for key in exploded
            ):
                raise ValueError(f"the body's field {name!r} would set another field, a parameter or a credential")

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
    # Kubernetes offers JSON Patch first, with an object for its schema, though that format is a list.
    offered.sort(key=lambda each: (_PREFERRED.index(_kind(each[0])), each[0] != _JSON, "json-patch" in each[0]))
    if not offered:
        return None
    body = next(filter(None, (_body(*each, request_body, schemas) for each in offered)), None)
    if body is None:
        raise Unusable(f"its body is {' or '.join(name for name, _ in offered)}, which cannot be written from JSON")
    # Django REST framework offers one schema in every media type, though only multipart can carry its files.
    parts = next((each for each in offered if _kind(each[0]) == "multipart"), None)
    if parts and body.kind in ("json", "form") and _files_of(body.argument.node):
        for_files = _body(*parts, request_body, schemas)
        if for_files and for_files.files:
            argument = body.argument._replace(description=for_files.argument.description)
            return replace(body, argument=argument, for_files=for_files)
    return body


def _body(name: str, media: Json, request_body: Json, schemas: Schemas) -> Body | None:
    kind, media_type = _kind(name), _concrete(name)
    node = schemas.of(media.get("schema") or {"json": {}, "raw": _STRING}.get(kind, _OBJECT))
    types = {each for form in node.forms() for each in types_of(form.keywords)}
    is_file = any(map(_is_file, node.forms()))
    if (kind == "json" and is_file and not media_type) or (kind == "form" and types == {"string"}):
        kind = "raw"
    if kind == "raw" and types & {"object", "array"} and "string" not in types:
        return None
    if kind == "raw":
        node = node if "string" in types else schemas.of(_STRING)
        is_text = name.startswith("text/") or re.search("xml|yaml|json|form|graphql|sql", name)
        files = frozenset([""] if is_file or not is_text else ())
    else:
        files = _files_of(node) if kind == "multipart" else frozenset()
    notes = [f"Sent as {name}." if kind == "raw" else "", _ABOUT_FILES if files else ""]
    described = text(request_body.get("description"), LONGEST_DESCRIPTION)
    argument = Argument(node, flag(request_body.get("required")), " ".join(filter(None, [described, *notes])))
    return Body(kind, media_type or (_JSON if kind == "json" else ""), argument, mapping(media.get("encoding")), files)


def _files_of(node: Node) -> frozenset[str]:
    fields = (field for form in node.forms() for field in form.properties.items())
    return frozenset(name for name, each in fields if any(map(_is_file, each.forms(with_members=True))))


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
