"""SDK objects as the JSON that they were made from.

`model_dump` is not used because in JSON mode it turns NaN into null, which would make a broken argument
look like an absent one. Here a dict, which is how every SDK holds arguments, is passed on untouched.
"""

import base64
from enum import Enum
from typing import Any

from pydantic import BaseModel

#: Fields that the provider did not send. The SDKs add them, mostly by parsing arguments leniently.
_ADDED_BY_SDKS = frozenset({"parsed", "parsed_arguments", "parsed_output", "snapshot", "sdk_http_response"})


def _is_absent(value: object) -> bool:
    """Mistral's SDK marks a field that was not sent with a model that is false."""
    return value is None or (isinstance(value, BaseModel) and not value)


def plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {
            (name in fields and fields[name].alias) or name: plain(item)
            for name, item in value
            if not _is_absent(item) and name not in _ADDED_BY_SDKS
        }
    if isinstance(value, list):
        return [item if isinstance(item, list) else plain(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value
