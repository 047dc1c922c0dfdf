"""The part of a transaction that reserves calls' costs in budgets, and gives back those that turn out to be unspent."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import NamedTuple

from toolfleet_contracts import State
from toolfleet_contracts.states import NO_EFFECT
from toolfleet_workers.ledger import budgets
from toolfleet_workers.ledger.budgets import Account, account_name
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.digests import keyed_name
from toolfleet_workers.lifecycle.records import CallRecord, TurnRecord
from toolfleet_workers.tools.budget import Budget

#: The thread's own context has 28 digits, and the application may have changed it.
_EXACT = Context(prec=100)


class Cost(NamedTuple):
    budget: Budget
    #: The name of the budget's count that the call falls under.
    count_name: str
    amount: Decimal


class Shortfall(NamedTuple):
    cost: Cost
    left: Decimal
    renews_at: float | None


@dataclass(slots=True)
class Request:
    turn: TurnRecord
    call: CallRecord
    costs: Sequence[Cost]
    #: The answer. If it is empty, all of the costs are reserved, and else none is.
    shortfalls: list[Shortfall]


class Spending:
    """However many calls there are, it uses two statements."""

    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self.requests: list[Request] = []

    def settle(self, changed: Collection[TurnRecord]) -> None:
        due = [(t, c) for t in changed for c in t.changed.values() if "spent" in c.policy and _is_out_of_date(c)]
        if not (due or self.requests):
            return
        requests, self.requests = self.requests, []
        names = {name for _, call in due for name in call.policy["spent"]}
        accounts = budgets.lock(self._tx, names | {self._name(cost) for each in requests for cost in each.costs})
        for turn, call in due:
            refunded = call.policy["refunded"] = not call.policy.get("refunded")
            for name, amount in call.policy["spent"].items():
                change = _EXACT.subtract if refunded else _EXACT.add
                accounts[name].spent = max(change(accounts[name].spent, Decimal(amount)), Decimal(0))
            if call.state is State.PENDING_APPROVAL:  # it reserves anew if it is approved
                del call.policy["spent"], call.policy["refunded"]
            turn.amend(call)
        for request in requests:
            self._reserve(request, [(cost, accounts[self._name(cost)]) for cost in request.costs])
        budgets.save(self._tx, accounts.values())

    def _name(self, cost: Cost) -> str:
        return account_name(keyed_name(cost.count_name, self._tx.codec.keyed), cost.budget.renews_at(self._tx.now))

    def _reserve(self, request: Request, costs: Sequence[tuple[Cost, Account]]) -> None:
        turn, call = request.turn, request.call
        waived = call.policy.get("over_budget", ()) if call.approver else ()
        for cost, account in costs:
            account.cap = cost.budget.limit
            left = max(_EXACT.subtract(account.cap, account.spent), Decimal(0))
            if cost.amount > left and cost.budget.name not in waived:
                request.shortfalls.append(Shortfall(cost, left, account.renews_at))
        if not (request.shortfalls or turn.dry_run):
            for cost, account in costs:
                account.spent = _EXACT.add(account.spent, cost.amount)
            call.policy["spent"] = {account.name: str(cost.amount) for cost, account in costs}
            turn.amend(call)


def _is_out_of_date(call: CallRecord) -> bool:
    unspent = (
        call.state in NO_EFFECT or call.state is State.PENDING_APPROVAL or call.undo == "done"
    ) and not call.contradicted
    return unspent != call.policy.get("refunded", False)
