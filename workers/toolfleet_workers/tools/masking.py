"""Masks secrets in what people and models see: secret fields by name, and their values wherever they are quoted."""

import base64
import json
import re
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self
from urllib.parse import quote, quote_plus

from toolfleet_contracts.arguments import to_text
from toolfleet_contracts.text import storable
from toolfleet_workers.tools.canonical import canonical

MASK = "**********"
#: A shorter value is masked only in its own field, since it would match all over ordinary text.
_MIN_MASKED_LENGTH = 3
#: A shorter value may equal an amount, or be part of a date or an id, by chance.
_DISTINCTIVE = 8


@dataclass(frozen=True)
class Secrets:
    """The names of a call's secret fields, and the values to mask wherever they appear."""

    names: frozenset[str] = frozenset()
    values: frozenset[str] = frozenset()

    @classmethod
    def of_call(cls, names: frozenset[str], arguments: str | None, masked: str | None = None) -> Self:
        """Collect the secrets in a call's JSON arguments: the values of the named fields, and whatever `masked` hides.

        `masked` can hide more than the named fields, because a bulk call may pass a secret to a plain field of an item.
        """
        if not arguments or not (names or masked):
            return cls(names)
        given = json.loads(arguments)
        values = {*_leaves(given, names, True), *(_hidden(given, json.loads(masked)) if masked else ())}
        # Masking a short secret that a plain argument happens to equal would show what the secret is.
        plain = _leaves(json.loads(masked) if masked else given, names, False)
        return cls(names, frozenset(values.difference(each for each in plain if len(each) < _DISTINCTIVE)))

    @classmethod
    def of_all(cls, several: Collection["Secrets"]) -> Self:
        return cls(*(frozenset().union(*parts) for parts in zip(*((s.names, s.values) for s in several), strict=True)))

    def __bool__(self) -> bool:
        return bool(self.names or self.values)

    def with_loaded(self, values: Mapping[str, Any], arguments: str) -> "Secrets":
        """Add the secret values as the handler gets them, which validators and defaults may have changed."""
        if not self.names:
            return self
        try:
            loaded = set(_leaves(json.loads(canonical(values)), self.names, True))
        except ValueError:  # a value that is not JSON
            return self
        return Secrets(self.names, self.values | loaded.difference(_leaves(json.loads(arguments), self.names, True)))

    def safe_text(self, text: str, limit: int | None = 2000) -> str:
        """Return text from a tool's code with its secrets masked, in a form that can be stored and shown."""
        return storable(self._scrubbed(text), limit)

    def seconds_to_mask(self, json_text: str) -> float:
        """An estimate from above for a call's arguments. Every secret is looked for in every string and number."""
        parts = json_text.count(",") + json_text.count(":")
        return len(self.values) * (2e-5 + parts * 1e-7 + len(json_text) * 2e-9)

    def occur_in(self, text: str) -> bool:
        return any(spelling in text for spelling in self._spellings)

    def mask(self, value: Any) -> Any:
        """A copy of plain JSON without the secrets, at any depth."""
        if isinstance(value, dict):
            if value.keys() == {"bytes", "base64"}:
                value = value | {"base64": self._scrubbed_base64(value["base64"])}
            return {
                self._scrubbed(name): MASK if name in self.names and item is not None else self.mask(item)
                for name, item in value.items()
            }
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        if isinstance(value, str):
            return self._scrubbed(value)
        return MASK if not isinstance(value, bool | None) and str(value) in self._spellings else value

    def mask_arguments(self, arguments: dict[str, Any]) -> str | None:
        """Return the masked arguments as JSON text, or None if they hold no secret."""
        masked = self.mask(arguments) if self else arguments
        return None if masked == arguments else to_text(masked)

    def mask_output(self, output: Any) -> Any:
        """Mask an output. If it has secret fields of its own, their values are masked wherever it quotes them."""
        return Secrets(self.names, self.values.union(_leaves(output, self.names, True))).mask(output)

    def _scrubbed(self, text: str) -> str:
        for spelling in self._spellings:
            if spelling not in text:
                continue
            # A short number is masked only where it is not part of a longer number or a date.
            if spelling.isdigit() and len(spelling) < _DISTINCTIVE:
                text = re.sub(rf"(?<!\d)(?<!\d[-.:/]){spelling}(?![-.:/]?\d)", MASK, text)
            else:
                text = text.replace(spelling, MASK)
        return text

    def _scrubbed_base64(self, encoded: Any) -> Any:
        try:
            data = base64.b64decode(encoded, validate=True)
        except (TypeError, ValueError):  # the tool's own fields of those names
            return encoded
        text = self._scrubbed(data.decode(errors="surrogateescape"))
        return base64.b64encode(text.encode(errors="surrogateescape")).decode()

    @cached_property
    def _spellings(self) -> list[str]:
        """Each value as it is, and as JSON, Python and URLs write it. Longest first, since one may hold another."""
        found = set()
        for value in self.values:
            found |= {value, value.strip(), json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]}
            found |= {repr(value)[1:-1], quote(value, errors="replace"), quote_plus(value, errors="replace")}
            found.add(quote(value, safe="", errors="replace"))
        return sorted(
            (each for each in found if len(each) >= _MIN_MASKED_LENGTH and each not in MASK), key=len, reverse=True
        )


NO_SECRETS = Secrets()


def _leaves(value: Any, names: Set[str], secret: bool, within: bool = False) -> Iterator[str]:
    """The strings and numbers that are in the named fields, or with `secret` false those that are not."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, names, secret, within or name in names)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, names, secret, within)
    elif within == secret and not isinstance(value, bool | None) and value != "":
        yield str(value)


def _hidden(value: Any, masked: Any) -> Iterator[str]:
    """Yield the parts of `value` that its masked copy hides."""
    if masked == MASK:
        yield from _leaves(value, frozenset(), False)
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
