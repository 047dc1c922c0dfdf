"""Reserving a call's costs, as the last check before its handler."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

from toolfleet_contracts import Code, NextStep
from toolfleet_contracts.codes import Problem, Refused
from toolfleet_contracts.merge import Merge
from toolfleet_workers.execution.attempt import Attempt
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.scheduling.claims import ClaimedCall
from toolfleet_workers.scheduling.operations import Reserve
from toolfleet_workers.scheduling.spending import Cost, Shortfall
from toolfleet_workers.tools.budget import Budget
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.limit import count_name
from toolfleet_workers.tools.rules import as_cost


async def reserve(attempt: Attempt, claimed: ClaimedCall, ctx: Context) -> AttemptResult | None:
    """Returns the call's result if it may not run. The application's own functions may raise here."""
    tool, hooks = attempt.claim.tool, attempt.hooks
    try:
        costs = [await _cost(attempt, claimed, ctx, budget) for budget in tool.options.budgets]
    except Refused as refused:
        return AttemptResult(AttemptOutcome.REFUSED, refused.problem)
    attempt.submit(reserving := Reserve(claimed, costs))
    if not (shortfalls := await asyncio.wrap_future(reserving.outcome)):
        return AttemptResult(AttemptOutcome.NOT_ENTERED) if shortfalls is None else None
    # A bulk call's item, a call in doubt and a call of an all_or_nothing turn cannot stop to ask.
    may_ask = not (claimed.is_item or claimed.dry_run or claimed.in_doubt or Merge.parse(claimed.merge).atomic)
    for shortfall in shortfalls:
        if not (may_ask and shortfall.cost.budget.asks_approval):
            step = NextStep.ASK_USER if shortfall.left or shortfall.renews_at else NextStep.DO_NOT_RETRY
            told = f"{_explained(shortfall)} The call did not run."
            return AttemptResult(AttemptOutcome.REFUSED, Problem(Code.BUDGET_EXCEEDED, told, step))
    with attempt.in_hook():
        asked = await hooks.approval(tool, ctx, attempt.arguments(claimed), claimed.secrets, in_any_case=True)
    assert asked is not None
    waived = claimed.policy.get("over_budget", []) if claimed.approved else []
    asked.policy["over_budget"] = [*waived, *(each.cost.budget.name for each in shortfalls)]
    preview = " ".join(filter(None, [*map(_explained, shortfalls), asked.preview]))
    return AttemptResult(AttemptOutcome.UNAPPROVED, approval=replace(asked, preview=preview))


async def _cost(attempt: Attempt, claimed: ClaimedCall, ctx: Context, budget: Budget) -> Cost:
    loaded, amount = attempt.arguments(claimed), Decimal(1)
    if rule := budget.cost:
        with attempt.in_hook():
            given = await attempt.hooks.call(
                attempt.place("cost", claimed), rule.function, *rule.given(ctx, loaded.args)
            )
        amount = as_cost(given, budget.name)
    scope = budget.scope_of_call(claimed.actor, loaded.values, claimed.conversation) if budget.per else ""
    return Cost(budget, count_name(attempt.registry.name, budget.name, scope), amount)


def _explained(shortfall: Shortfall) -> str:
    budget, at = shortfall.cost.budget, shortfall.renews_at
    renews = f"It renews at {datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M} UTC." if at else "It does not renew."
    return f"The budget {budget.name} has {shortfall.left} left, and this call costs {shortfall.cost.amount}. {renews}"
