"""What is wrong with a value, and the words in which a model is told.

Messages name fields and rules, never values: they are stored, and a value may be a secret.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from toolfleet_contracts.budget import OutOfTime
from toolfleet_contracts.codes import Code, Refused
from toolfleet_contracts.schemas.graph import Node, type_of

MAX_FAULTS = 20
_MAX_ALTERNATIVES = 5
_MAX_FAULT_LENGTH = 2000

Path = tuple[str | int, ...]

#: Rules that are worded only if they are shown: the node's own keywords, or the types that it takes.
OWN, TYPE = "own", "type"
REQUIRED, UNKNOWN = "is required", "is not a known argument"

FORMS = {
    "date": "YYYY-MM-DD",
    "time": "HH:MM:SS with an offset, such as 09:30:00Z or 09:30:00+01:00",
    "date-time": "YYYY-MM-DDTHH:MM:SS with an offset, such as 2026-01-31T09:30:00Z or 2026-01-31T09:30:00+01:00",
    "duration": "ISO 8601, such as P3D or PT1H30M",
    "uuid": "8-4-4-4-12 hexadecimal digits, such as 123e4567-e89b-42d3-a456-426614174000",
    "regex": "an ECMAScript regular expression, such as ^[a-z]+$",
    "ipv4": "such as 192.0.2.1",
    "ipv6": "such as 2001:db8::1",
    "uri-template": "such as https://example.com/orders/{id}",
    "json-pointer": "such as /orders/0/id",
    "relative-json-pointer": "such as 1/id",
    **dict.fromkeys(("email", "idn-email"), "such as name@example.com"),
    **dict.fromkeys(("hostname", "idn-hostname"), "such as www.example.com"),
    **dict.fromkeys(("uri", "iri"), "with its scheme and no spaces, such as https://example.com/a%20b"),
    **dict.fromkeys(("uri-reference", "iri-reference"), "with no spaces, such as /a%20b or https://example.com/a"),
}
_NOT_FINITE = ("nan", "inf", "infinity")
_SIZES = {
    "minItems": "must have at least {} items",
    "maxItems": "must have at most {} items",
    "minProperties": "must have at least {} properties",
    "maxProperties": "must have at most {} properties",
}


class Fault(NamedTuple):
    #: From the value that was checked to the part that is wrong.
    path: Path
    #: The end of a sentence about that part, or `OWN` or `TYPE`.
    rule: str
    node: Node | None = None
    value: Any = None
    #: For a union, the first fault of each branch that came as near as any.
    alternatives: Sequence["Fault"] = ()

    def under(self, step: str | int) -> "Fault":
        return Fault((step, *self.path), self.rule, self.node, self.value, self.alternatives)


def refusal(faults: Sequence[Fault]) -> Refused:
    return invalid_arguments([_sentence(fault, ())[:_MAX_FAULT_LENGTH] for fault in faults])


def invalid_arguments(faults: Sequence[str]) -> Refused:
    more = "; and more" if len(faults) > MAX_FAULTS else ""
    return Refused(Code.INVALID_ARGUMENTS, f"{'; '.join(faults[:MAX_FAULTS])}{more}.")


def too_costly(error: OutOfTime) -> Refused:
    advice = "send shorter or simpler values, or fewer such calls at once"
    return invalid_arguments([f"{field_name(error.path)} would take too long to check; {advice}"])


def field_name(path: Sequence[str | int]) -> str:
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in path)
    return f"`{name.removeprefix('.')}`" if name else "The arguments"


def one_of(options: Iterable[object]) -> str:
    return "one of " + ", ".join(json.dumps(option, ensure_ascii=False, default=str) for option in options)


def _sentence(fault: Fault, above: Path) -> str:
    parts, last = [], None
    for path, rule in dict.fromkeys(islice(_alternatives(fault, above), _MAX_ALTERNATIVES)):
        parts.append(rule if path == last else f"{field_name(path)} {rule}")
        last = path
    return ", or ".join(parts)


def _alternatives(fault: Fault, above: Path) -> Iterator[tuple[Path, str]]:
    path = (*above, *fault.path)
    for each in fault.alternatives:
        yield from _alternatives(each, path)
    if not fault.alternatives:
        yield path, _rule(fault)


def _rule(fault: Fault) -> str:
    node = fault.node
    if node is None:
        return fault.rule
    if fault.rule == REQUIRED:
        return f"{REQUIRED}{_hint(node)}"
    if (options := node.options()) is not None and not _passes(node, "enum", options, fault.value):
        return f"must be {one_of(options)}"
    if type_of(fault.value) not in node.types:
        return f"must be of type {_types(node)}{_wanted(node, fault.value)}" if node.types else "is not allowed"
    if isinstance(fault.value, list | dict):  # a native error would hold a copy of it
        broken = (name for name in node.own if not _passes(node, name, node.own[name], fault.value))
        name = next(broken, "type")
        return _SIZES.get(name, f"breaks the rule {name}: {{}}").format(json.dumps(node.own.get(name), default=str))
    error = next(node.own_validator.iter_errors(fault.value))
    if error.kind.name == "format":
        name = node.own["format"]
        return f"must be a valid {name}" + (f" ({FORMS[name]})" if name in FORMS else "")
    return f"is invalid: {error.message}"


def _wanted(node: Node, value: object) -> str:
    """What the name of a type leaves unsaid to a model that sent this value."""
    if (name := node.own.get("format")) in FORMS and "string" in node.types:
        return f", as a {name} ({FORMS[name]})"
    if isinstance(value, str) and value.lstrip("+-").lower() in _NOT_FINITE and node.types & {"integer", "number"}:
        return ", and NaN and Infinity are not JSON numbers"
    return ""


def _passes(node: Node, keyword: str, rule: object, value: object) -> bool:
    return node.dialect.compile({keyword: rule}).is_valid(value)


def _types(node: Node) -> str:
    return " or ".join(sorted(node.types - ({"integer"} if "number" in node.types else set())))


def _hint(missing: Node) -> str:
    """A missing field's type or allowed values, if the schema gives them."""
    for node in (missing, *missing.all_of):
        if (options := node.options()) is not None:
            return f" ({one_of(options)})"
        if "type" in node.own:
            return f" ({_types(node)})"
    return ""
