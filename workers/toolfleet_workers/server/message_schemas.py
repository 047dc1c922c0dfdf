"""The JSON Schemas of the messages on the broker, for producers in other languages."""

import json
from typing import Any

from pydantic import TypeAdapter

from toolfleet_contracts.messages import REQUEST, Delivery, Header, Reply

_MESSAGES: dict[str, TypeAdapter[Any]] = {
    "header": TypeAdapter(Header),
    "request": REQUEST,
    "reply": TypeAdapter(Reply),
    "delivery": TypeAdapter(Delivery),
}


def files() -> dict[str, str]:
    """Return the text of each schema file, by file name."""
    texts = {}
    for name, message in _MESSAGES.items():
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **message.json_schema()}
        # `kind` has a default in Python, but a worker needs it to tell one request from another.
        for variant in schema.get("oneOf", ()):
            schema["$defs"][variant["$ref"].rpartition("/")[2]]["required"].append("kind")
        texts[f"{name}.json"] = json.dumps(schema, indent=2) + "\n"
    return texts
