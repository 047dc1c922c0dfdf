"""A rate, a concurrency or both, shared by every worker and by every tool that names it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from toolfleet_contracts import Actor
from toolfleet_contracts.text import digest, slug
from toolfleet_workers.tools.templates import Template

_RATE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*/\s*([0-9]*)\s*(s|sec|second|m|min|minute|h|hour|d|day)\s*")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Limit:
    """
    rate: handler entries over time, evenly spaced: "20/s", "100/min", "50/10s".
    burst: how many entries may come at once after a quiet spell.
    concurrency: handlers that may run at once.
    per: what gets a limit of its own: "tenant", "actor", a template such as "{account_id}", or
        several of these. By default everyone shares one.
    """

    def __init__(
        self,
        name: str,
        *,
        rate: str | None = None,
        burst: int = 1,
        concurrency: int | None = None,
        per: str | Sequence[str] = (),
    ) -> None:
        self.name = slug(name, "limit")
        if rate is None and concurrency is None:
            raise ValueError(f"Limit {name!r} needs a rate, a concurrency or both.")
        if burst < 1 or (concurrency is not None and concurrency < 1):
            raise ValueError(f"Limit {name!r}: burst and concurrency are at least 1.")
        self.rate = rate
        #: Seconds between entries; 0 without a rate.
        self.interval = 0.0 if rate is None else _interval(rate)
        self.burst = burst
        self.concurrency = concurrency
        self.per = (per,) if isinstance(per, str) else tuple(per)
        self.templates = [Template(scope) for scope in self.per if scope not in ("tenant", "actor")]
        if not all(template.fields for template in self.templates):
            raise ValueError(f'Limit {name!r}: per is "tenant", "actor" or a template such as "{{account_id}}".')
        #: Whether two calls of one tenant can fall under different counts.
        self.narrow = bool(self.templates) or "actor" in self.per

    def described(self) -> dict[str, Any]:
        return {"rate": self.rate, "burst": self.burst, "concurrency": self.concurrency, "per": list(self.per)}

    def __repr__(self) -> str:
        fields = f"rate={self.rate!r}, burst={self.burst}, concurrency={self.concurrency}, per={self.per}"
        return f"Limit({self.name!r}, {fields})"

    def scope_of_tenant(self, tenant: str) -> str:
        return digest(tenant) if self.per else ""

    def scope_of_call(self, actor: Actor, values: Mapping[str, Any]) -> str:
        return digest(
            actor.tenant if "tenant" in self.per or "actor" in self.per else "",
            actor.id if "actor" in self.per else "",
            *(template.identify_fields(actor, values) for template in self.templates),
        )


def count_name(fleet: str, limit: str, scope: str) -> str:
    """The name of one of a limit's counts, in the ledger and in Redis."""
    return f"{fleet}:{limit}:{scope}"


def _interval(rate: str) -> float:
    match = _RATE.fullmatch(rate) if isinstance(rate, str) else None
    if not match or not float(match[1]) or not int(match[2] or 1):
        raise ValueError(f'A rate looks like "20/s", "100/min", "5/h" or "50/10s"; got {rate!r}.')
    return int(match[2] or 1) * _SECONDS[match[3][0]] / float(match[1])
