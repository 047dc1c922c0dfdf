"""A rate, a concurrency or a breaker, shared by every worker and by every tool that names it."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from toolfleet_contracts import Actor
from toolfleet_contracts.text import digest, slug
from toolfleet_workers.tools.rules import Rule
from toolfleet_workers.tools.templates import Template

_RATE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*/\s*([0-9]*)\s*(s|sec|second|m|min|minute|h|hour|d|day)\s*")
_OF_TENANT = frozenset({"tenant", "actor", "conversation"})
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Scoped:
    """What a limit and a budget share: a name, and a count for everyone or one for each of `per`."""

    def __init__(self, name: str, per: str | Sequence[str], cost: Callable[..., Any] | None) -> None:
        self.name, kind = slug(name, type(self).__name__.lower()), type(self).__name__
        self.per = (per,) if isinstance(per, str) else tuple(per)
        self.templates = [Template(scope) for scope in self.per if scope not in _OF_TENANT]
        if not all(template.fields for template in self.templates):
            raise ValueError(
                f'{kind} {name!r}: per is "tenant", "actor", "conversation" or a template such as "{{account_id}}".'
            )
        #: Whether two calls of one tenant can fall under different counts.
        self.narrow = bool(set(self.per) - {"tenant"})
        self.cost = None if cost is None else Rule(cost, f"the cost of {name!r}")

    def scope_of_tenant(self, tenant: str) -> str:
        return digest(tenant) if self.per else ""

    def scope_of_call(self, actor: Actor, values: Mapping[str, Any], conversation: str | None) -> str:
        return digest(
            "" if _OF_TENANT.isdisjoint(self.per) else actor.tenant,
            actor.id if "actor" in self.per else "",
            *(template.identify_fields(actor, values) for template in self.templates),
            *([conversation or ""] if "conversation" in self.per else []),
        )


@dataclass(frozen=True, slots=True)
class Breaker:
    """Closes a limit after so many `failures` in a row, and lets one call try again after `reset` seconds.

    when_open: whether calls wait meanwhile, or fail at once without having run.
    """

    failures: int = 5
    reset: float = 60
    when_open: Literal["wait", "fail"] = "wait"

    def __post_init__(self) -> None:
        if not (self.failures >= 1 and 0 < self.reset <= 86400 and self.when_open in ("wait", "fail")):
            raise ValueError('A breaker takes failures of 1 or more, a reset within a day, and "wait" or "fail".')


class Limit(Scoped):
    """
    rate: handler entries over time, evenly spaced: "20/s", "100/min", "50/10s".
    burst: how many entries may come at once after a quiet spell.
    cost: a function of `(args)` or `(ctx, args)` that says how much of the rate a call uses. By default it is 1.
    concurrency: handlers that may run at once.
    per: what gets a limit of its own: "tenant", "actor", "conversation", a template such as "{account_id}", or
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
        cost: Callable[..., Any] | None = None,
        breaker: Breaker | None = None,
    ) -> None:
        super().__init__(name, per, cost)
        if rate is None and concurrency is None and breaker is None:
            raise ValueError(f"Limit {name!r} needs a rate, a concurrency or a breaker.")
        if burst < 1 or (concurrency is not None and concurrency < 1):
            raise ValueError(f"Limit {name!r}: burst and concurrency are at least 1.")
        if self.cost and (rate is None or self.cost.is_async):
            raise ValueError(f"Limit {name!r}: a cost needs a rate, and cannot be async.")
        if not isinstance(breaker, Breaker | None):
            raise ValueError(f"Limit {name!r}: breaker is a Breaker.")
        self.rate = rate
        #: Seconds between entries; 0 without a rate.
        self.interval = 0.0 if rate is None else interval_of(rate)
        self.burst = burst
        self.concurrency = concurrency
        self.breaker = breaker
        #: It is set while an operator has changed the rate, so that the old rate's count holds nothing back.
        self.version = ""

    def changed(self, rate: str | None, concurrency: int | None) -> "Limit":
        limit = copy.copy(self)
        if rate and self.rate:
            limit.rate, limit.interval = rate, interval_of(rate)
            limit.version = f"@{limit.interval}"
        limit.concurrency = self.concurrency and (concurrency or self.concurrency)
        return limit

    def described(self) -> dict[str, Any]:
        plain = {"rate": self.rate, "burst": self.burst, "concurrency": self.concurrency, "per": list(self.per)}
        return plain | {"weighted": bool(self.cost), "breaker": self.breaker and asdict(self.breaker)}

    def __repr__(self) -> str:
        fields = f"rate={self.rate!r}, burst={self.burst}, concurrency={self.concurrency}, per={self.per}"
        return f"Limit({self.name!r}, {fields}, cost={self.cost}, breaker={self.breaker})"


def count_name(fleet: str, limit: str, scope: str) -> str:
    """The name of one of a limit's counts, in the ledger and in Redis."""
    return f"{fleet}:{limit}:{scope}"


def limit_of_count(name: str) -> str | None:
    """Returns None for a name that is not a count's, such as a resource's."""
    return parts[1] if len(parts := name.split(":")) == 3 else None


def interval_of(rate: str) -> float:
    match = _RATE.fullmatch(rate) if isinstance(rate, str) else None
    if match and (count := float(match[1])):
        interval = float(match[2] or 1) * _SECONDS[match[3][0]] / count
        if 0 < interval < math.inf:  # a number that is too long for a float becomes infinity
            return interval
    raise ValueError(f'A rate looks like "20/s", "100/min", "5/h" or "50/10s"; got {rate!r:.80}.')
