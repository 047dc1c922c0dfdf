"""Working through many turns in transactions that stay small, so that workers never wait long for them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import select

from toolfleet_workers.ledger.schema import turns
from toolfleet_workers.ledger.tx import Tx

#: The most rows, and about the most weight of turns, that one transaction takes on.
STEP = 500


class Head(NamedTuple):
    id: int
    identity: str
    actor_id: str
    parent: str | None
    weight: int
    erasing: tuple[str, ...] | None

    @classmethod
    def of(cls, row: Sequence[Any]) -> "Head":
        return cls._make([*row[:-1], row[-1] and tuple(row[-1])])


HEADS = select(*(turns.c[name] for name in Head._fields))


def of_fleet(fleet: str) -> Any:
    """Appending "" keeps the planner from choosing an index on the fleet over the one on the id."""
    return turns.c.fleet.concat("") == fleet


def one_step(tx: Tx, query: Any) -> tuple[list[Head], bool]:
    """Returns the first turns that a query of `HEADS` finds, and whether it may have more."""
    first = next(in_steps([Head.of(row) for row in tx.run(query.limit(STEP))]), [])
    return first, sum(head.weight for head in first) >= STEP


def in_steps(heads: Sequence[Head]) -> Iterator[list[Head]]:
    part, weight = list[Head](), 0
    for head in heads:
        part.append(head)
        if (weight := weight + head.weight) >= STEP:
            yield part
            part, weight = [], 0
    if part:
        yield part


def ids_of(heads: Sequence[Head]) -> list[int]:
    return [head.id for head in heads]
