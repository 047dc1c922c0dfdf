"""What limits keep in the ledger besides holds and pauses: which queues wait for them, and embedded workers' rates."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, select

from toolfleet_workers.ledger.schema import limit_requests, rates
from toolfleet_workers.ledger.sql import among, insert_rows
from toolfleet_workers.ledger.tx import Tx


class Request(NamedTuple):
    name: str
    queue: str
    since: float
    until: float


_REQUESTS = select(limit_requests).where(among(limit_requests.c.name), limit_requests.c.until > bindparam("now"))
_request = insert_rows(limit_requests, Request._fields)
_SAVE_REQUESTS = _request.on_conflict_do_update(
    index_elements=["name", "queue"], set_={"since": _request.excluded.since, "until": _request.excluded.until}
)
_rate = insert_rows(rates, ["name", "idle_at"])
_LOCK_RATES = _rate.on_conflict_do_update(index_elements=["name"], set_={"idle_at": rates.c.idle_at}).returning(rates)
_SAVE_RATES = _rate.on_conflict_do_update(index_elements=["name"], set_={"idle_at": _rate.excluded.idle_at})


def requests(tx: Tx, names: Collection[str]) -> list[Request]:
    return [Request(*row) for row in tx.run_rows(_REQUESTS, [(name,) for name in names], now=tx.now)]


def save_requests(tx: Tx, changed: Sequence[Request]) -> None:
    tx.write(_SAVE_REQUESTS, sorted(map(tuple, changed)))


def lock_rates(tx: Tx, names: Collection[str]) -> dict[str, float]:
    """Returns when each of these counts is next idle."""
    return dict(tx.run_rows(_LOCK_RATES, [(name, 0.0) for name in sorted(names)]))


def save_rates(tx: Tx, idle_at: Mapping[str, float]) -> None:
    tx.run_rows(_SAVE_RATES, list(idle_at.items()))
