"""Keeping secrets out of what people and models see: fields by their names, and values wherever they are quoted."""

import json
from collections.abc import Collection, Iterator, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self
from urllib.parse import quote, quote_plus

from toolfleet_contracts.arguments import to_text
from toolfleet_contracts.text import storable

MASK = "**********"
#: A shorter value is masked only where it is a whole string, since it would match all over ordinary text.
_SHORTEST = 3


@dataclass(frozen=True)
class Secrets:
    names: frozenset[str] = frozenset()
    values: frozenset[str] = frozenset()

    @classmethod
    def of_call(cls, names: frozenset[str], arguments: str | None, masked: str | None = None) -> Self:
        """Those in the named fields, and those that `masked` hides besides, as it does in a bulk call's item."""
        if not arguments or not (names or masked):
            return cls(names)
        given = json.loads(arguments)
        hidden = _hidden(given, json.loads(masked)) if masked else ()
        return cls(names, frozenset([*_named(given, names), *hidden]))

    @classmethod
    def of_all(cls, several: Collection["Secrets"]) -> Self:
        return cls(*(frozenset().union(*parts) for parts in zip(*((s.names, s.values) for s in several), strict=True)))

    def __bool__(self) -> bool:
        return bool(self.names or self.values)

    def safe_text(self, text: str, limit: int | None = 2000) -> str:
        """Text from a tool's code, fit to store and to show."""
        for spelling in self._spellings:
            text = text.replace(spelling, MASK)
        return storable(text, limit)

    def quoted_in(self, text: str) -> set[str]:
        return {spelling for spelling in self._spellings if spelling in text}

    def mask(self, value: Any) -> Any:
        """A copy of plain JSON without the secrets, at any depth."""
        if isinstance(value, dict):
            return {
                self.safe_text(name, None) if self.quoted_in(name) else name: (
                    MASK if name in self.names and item is not None else self.mask(item)
                )
                for name, item in value.items()
            }
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        if isinstance(value, str):
            return MASK if value in self.values else self.safe_text(value, None) if self.quoted_in(value) else value
        return MASK if not isinstance(value, bool | None) and str(value) in self._spellings else value

    def mask_arguments(self, arguments: dict[str, Any]) -> str | None:
        """As JSON text, or None if they hold no secret."""
        masked = self.mask(arguments) if self else arguments
        return None if masked == arguments else to_text(masked)

    def mask_output(self, output: Any) -> Any:
        """Also masks the value of a secret field of the output where the output quotes it again."""
        return Secrets(self.names, self.values.union(_named(output, self.names))).mask(output)

    @cached_property
    def _spellings(self) -> list[str]:
        """Each value as it is, and as JSON, Python and URLs write it. Longest first, since one may hold another."""
        found = set()
        for value in self.values:
            found |= {value, value.strip(), json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]}
            found |= {repr(value)[1:-1], quote(value, errors="replace"), quote_plus(value, errors="replace")}
        return sorted((each for each in found if len(each) >= _SHORTEST and each not in MASK), key=len, reverse=True)


NO_SECRETS = Secrets()


def _named(value: Any, names: Set[str], hidden: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _named(item, names, hidden or name in names)
    elif isinstance(value, list):
        for item in value:
            yield from _named(item, names, hidden)
    elif hidden and not isinstance(value, bool | None) and value != "":
        yield str(value)


def _hidden(value: Any, masked: Any) -> Iterator[str]:
    """What is in `value` where its masked copy has masks."""
    if masked == MASK:
        yield from _named(value, frozenset(), hidden=True)
    elif isinstance(masked, dict):
        yield from _hidden(list(map(list, value.items())), list(map(list, masked.items())))
    elif isinstance(masked, list):
        for item, its_mask in zip(value, masked, strict=False):
            yield from _hidden(item, its_mask)
    elif value != masked:
        first, *between, last = masked.split(MASK)
        rest = value[len(first) : len(value) - len(last)]
        for kept in filter(None, between):
            secret, _, rest = rest.partition(kept)
            yield secret
        yield rest
