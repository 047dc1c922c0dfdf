"""Counting a token's requests against its rate. The count is in the ledger, so it holds across servers."""

import math
from typing import NamedTuple

from toolfleet_workers.ledger import limit_counts
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.tools.limit import interval_of

#: A share of one request, which makes up for the rounding of times.
_ROUNDING = 0.001


class Allowance(NamedTuple):
    granted: int
    #: The whole seconds after which there is room for another request.
    retry_after: int


def spend(tx: Tx, token_id: str, rate: str, wanted: int) -> Allowance:
    """Grants what requests it can. At `100/min`, an idle token has 100 at once, and gains one each 0.6 s."""
    name, interval, burst = f"token/{token_id}", interval_of(rate), max(1, int(float(rate.partition("/")[0])))
    owed = max(0.0, limit_counts.lock_rates(tx, [name])[name] - tx.now) / interval
    granted = max(0, min(wanted, math.floor(burst - owed + _ROUNDING)))
    if granted:
        limit_counts.save_rates(tx, {name: tx.now + (owed + granted) * interval})
    return Allowance(granted, max(1, math.ceil((owed + granted + 1 - burst) * interval)))
