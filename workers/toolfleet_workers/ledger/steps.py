"""Working through many turns in transactions that stay small, so that workers never wait long for them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Text, cast, func, select

from toolfleet_contracts.input_limits import MIB
from toolfleet_workers.ledger.schema import calls, turns
from toolfleet_workers.ledger.tx import Tx

T = TypeVar("T")

#: The most rows, and about the most weight of turns, that one transaction takes on.
STEP = 500
#: About the most bytes of results that are loaded or written at once. A turn's weight does not count those.
PART_BYTES = 16 * MIB


class Head(NamedTuple):
    id: int
    identity: str
    actor_id: str
    parent: str | None
    weight: int
    purged: bool
    erasing: tuple[str, ...] | None

    @classmethod
    def of(cls, row: Sequence[Any]) -> "Head":
        return cls._make([*row[:-1], row[-1] and tuple(row[-1])])


HEADS = select(*(turns.c[name] for name in Head._fields))
_SIZES = [func.coalesce(func.length(cast(calls.c[name], Text)), 0) for name in ("output", "unmasked", "images")]


def of_fleet(fleet: str) -> Any:
    """Appending "" keeps the planner from choosing an index on the fleet over the one on the id."""
    return turns.c.fleet.concat("") == fleet


def one_step(tx: Tx, query: Any) -> tuple[list[Head], bool]:
    """Returns the first turns that a query of `HEADS` finds, and whether it may have more."""
    first = next(in_steps([Head.of(row) for row in tx.run(query.limit(STEP))]), [])
    return first, sum(head.weight for head in first) >= STEP


def in_steps(heads: Sequence[Head]) -> Iterator[list[Head]]:
    return split(heads, lambda head: head.weight, STEP)


def in_parts(tx: Tx, heads: Sequence[Head]) -> list[list[Head]]:
    """Splits a step whose results are too large to load together."""
    sizes = select(calls.c.turn_id, func.sum(sum(_SIZES))).where(calls.c.turn_id.in_(ids_of(heads)))
    by_id: dict[int, int] = dict(tx.run(sizes.group_by(calls.c.turn_id)).all())
    return list(split(heads, lambda head: by_id.get(head.id, 0), PART_BYTES))


def split(items: Iterable[T], size_of: Callable[[T], int], enough: int) -> Iterator[list[T]]:
    part, size = list[T](), 0
    for item in items:
        part.append(item)
        if (size := size + size_of(item)) >= enough:
            yield part
            part, size = [], 0
    if part:
        yield part


def ids_of(heads: Sequence[Head]) -> list[int]:
    return [head.id for head in heads]
