"""A schema's draft and formats, and the native validators that follow from them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jsonschema_rs

_DRAFTS = {
    jsonschema_rs.Draft4Validator: 4,
    jsonschema_rs.Draft6Validator: 6,
    jsonschema_rs.Draft7Validator: 7,
    jsonschema_rs.Draft201909Validator: 2019,
}
#: The spellings that Python's types also take: a space before the time, no seconds, and no offset.
_TIME = re.compile(r"(?:(\d{4}-\d\d-\d\d)[Tt ])?(\d\d:\d\d)(:\d\d(?:\.\d+)?)?([Zz]|[-+]\d\d:\d\d)?")


def _in_full(text: str) -> str:
    if not (match := _TIME.fullmatch(text)):
        return text
    day, minutes, seconds, offset = match.groups()
    return f"{f'{day}T' if day else ''}{minutes}{seconds or ':00'}{offset or 'Z'}"


def _with_optional_offset(name: str) -> Callable[[str], bool]:
    is_valid = jsonschema_rs.validator_for({"format": name}, validate_formats=True).is_valid
    return lambda text: is_valid(text) or is_valid(_in_full(text))


_LOCAL_TIMES = {name: _with_optional_offset(name) for name in ("date-time", "time")}


class Dialect:
    def __init__(self, document: Mapping[str, Any], local_times: bool) -> None:
        try:
            self._validator: Any = jsonschema_rs.validator_cls_for(dict(document))
        except jsonschema_rs.ReferencingError as error:
            raise ValueError(error.message) from None
        self.draft = _DRAFTS.get(self._validator, 2020)
        self._formats = _LOCAL_TIMES if local_times else None

    def compile(self, schema: object) -> jsonschema_rs.Validator:
        """Raises `ValueError` for a schema that is invalid or that refers to another document."""
        validator: jsonschema_rs.Validator = self._validator(
            schema, validate_formats=True, formats=self._formats, offline=True, mask="the value"
        )
        return validator
