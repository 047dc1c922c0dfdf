"""Telling whether workers have the same tools. Any worker may answer any request, so they must."""

from collections.abc import Iterable, Mapping, Sequence

from toolfleet_contracts.text import digest
from toolfleet_workers.tools.registry import Registry

#: By tool: its queue, and a digest of how it is declared.
Catalog = Mapping[str, Sequence[str]]

_NAMED = 10


def catalog_of(registry: Registry) -> dict[str, list[str]]:
    return {
        name: [
            tool.options.queue,
            digest(tool.spec().model_dump_json(), *(role for roles in tool.role_sets for role in sorted(roles))),
        ]
        for name, tool in registry.tools.items()
    }


def difference(one: Catalog, other: Catalog) -> str | None:
    """Names the tools that only one catalog has, or that the two declare differently. Returns None if they agree."""
    names = sorted(name for name in one.keys() | other.keys() if one.get(name) != other.get(name))
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return f"{', '.join(names[:_NAMED])}{more}" if names else None


def difference_among(catalogs: Iterable[Catalog | None]) -> str | None:
    first, *others = [each for each in catalogs if each is not None] or [{}]
    return next(filter(None, (difference(first, other) for other in others)), None)


#: What to tell the operator after naming the difference.
ADVICE = (
    "Which tools a client is given depends on the worker that answers. That is expected during a rolling deploy. "
    "Otherwise, give every worker the whole fleet, or give each set of tools a fleet name of its own."
)
