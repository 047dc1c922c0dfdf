"""Refusing names of the model's choice that a server would read as another value than hooks and approvers do."""

from collections.abc import Collection, Set
from typing import Any

from toolfleet_workers.openapi.schemas import Node
from toolfleet_workers.upstream.credentials import is_credential

#: Rails and Laravel take this field for the request's method.
METHOD_FIELD = "_method"


def exploded_keys(name: str, pairs: list[tuple[str, str]]) -> list[str]:
    """Of the keys under which a value is written, those that do not begin with its own name."""
    return [key for key, _ in pairs if key != name and not key.startswith(f"{name}[")]


def is_taken(key: str, names: Set[str], location: str = "query") -> bool:
    """Whether a key of a query or a form would set one of `names`, which are in lower case, or a credential."""
    root = key.lstrip("[").partition("[")[0].rstrip("]").lower()  # `a[b]` is a part of `a`
    return key.lower() in names or root in names or root == METHOD_FIELD or is_credential(root, location)


def check_spelling(root: Node, body: Any) -> None:
    """Servers in Go and .NET read `Amount` as `amount`. Raises `ValueError` for such a field, at any depth."""
    levels: dict[frozenset[Node], _Level] = {}
    waiting = [(frozenset([root]), body)]
    while waiting:
        nodes, value = waiting.pop()
        if not nodes or not isinstance(value, dict | list):
            continue
        level = levels.get(nodes) or levels.setdefault(nodes, _Level(nodes))
        if isinstance(value, list):
            waiting += ((level.items, each) for each in value)
            continue
        for name, each in value.items():
            if name not in level.fields and (declared := level.spellings.get(name.casefold())):
                raise ValueError(f"the body's field {name!r} must be spelled {declared!r}")
            waiting.append((level.fields.get(name, level.others), each))


class _Level:
    """What some schemas of one value, with all their alternatives, say of its parts."""

    def __init__(self, nodes: Collection[Node]) -> None:
        forms = {form for node in nodes for form in node.forms()}
        fields: dict[str, set[Node]] = {}
        for form in forms:
            for name, each in form.properties.items():
                fields.setdefault(name, set()).add(each)
        self.fields = {name: frozenset(each) for name, each in fields.items()}
        self.spellings = {name.casefold(): name for name in sorted(fields)}
        self.items = frozenset(filter(None, (n for f in forms for n in (f.members.get("items"), *f.prefix_items))))
        self.others = frozenset(filter(None, (form.members.get("additionalProperties") for form in forms)))
