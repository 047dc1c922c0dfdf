"""The reply queues of turns that came over HTTP.

Their results stay in the outbox and never reach the broker, whose queues could not keep tenants apart. Each reader
gets, and can acknowledge, only the results of its own tenants.
"""

from collections.abc import Sequence

from toolfleet_contracts.messages import Delivery
from toolfleet_workers.ledger import notices, turns
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.lifecycle.notices import kept_queue
from toolfleet_workers.lifecycle.reports import view_of
from toolfleet_workers.service.caller import Caller

_AT_ONCE = 50


class ReplyQueue:
    """Every method blocks."""

    def __init__(self, database: Database, fleet: str, caller: Caller, name: str) -> None:
        caller.require(Purpose.SUBMIT)
        self._database = database
        self._fleet = fleet
        self._tenants = caller.tenants
        self._queue = kept_queue(name)
        self.reader = notices.Reader(self._queue, None if caller.tenants is None else tuple(caller.tenants))

    def take(self, retry_seconds: float) -> list[Delivery]:
        """Returns results that are due. Each falls due again, first after `retry_seconds`, until it is received."""
        with self._database.transaction(durable=False) as tx:
            due = notices.take_kept(tx, self._fleet, self._queue, self._tenants, _AT_ONCE, retry_seconds)
            calls = {ref: view_of(*found) for ref, found in turns.load_calls(tx, {n.ref for n in due}).items()}
            # A call that has been approved since has no result for now, and its next one brings a new notice.
            live = {n.id: call for n in due if (call := calls.get(n.ref)) and call.result}
            notices.clear(tx, self._fleet, [n.id for n in due if n.id not in live])
        return [Delivery(id=id, call=call) for id, call in live.items()]

    def receive(self, deliveries: Sequence[int]) -> None:
        self._database.query(notices.clear_kept, self._fleet, self._queue, self._tenants, deliveries)
