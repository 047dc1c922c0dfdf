"""The check for breakers. While one is open, its calls wait or fail, but for one at a time that probes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from toolfleet_contracts import Effect, State
from toolfleet_workers.ledger import breakers
from toolfleet_workers.lifecycle import calling_off, problems
from toolfleet_workers.lifecycle.breakers import BreakerState
from toolfleet_workers.lifecycle.steps import Step
from toolfleet_workers.scheduling.limits.base import Candidate, LimitCheck
from toolfleet_workers.scheduling.limits.waiting import Waiting
from toolfleet_workers.scheduling.transaction import Transaction
from toolfleet_workers.tools.limit import Limit

#: A write leaves the probe to a read for this long, which is enough for any worker to find one that waits.
_READS_FIRST = 0.7
_LOOK_AGAIN = 0.1


class BreakerCheck(LimitCheck):
    def __init__(self, waiting: Waiting) -> None:
        self._waiting = waiting
        #: The probes of the current transaction, each with its breaker's state from before.
        self._probes: list[tuple[Candidate, BreakerState]] = []

    def admit(self, transaction: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        self._probes, under = [], defaultdict(list)
        for candidate in candidates:
            for limit, name in candidate.claim.limits:
                if limit.breaker:
                    under[name].append((limit, candidate))
        if not under:
            return candidates
        tx, stopped = transaction.tx, set[Candidate]()
        states = {name: state for name, state in breakers.read(tx, under).items() if state.until}
        states |= (
            locked := breakers.lock(tx, [name for name, state in states.items() if (state.until or 0) <= tx.now])
        )
        for name, state in states.items():
            for limit, candidate in sorted(under[name], key=lambda pair: not _only_reads(pair[1])):
                if state.until is None or candidate in stopped:
                    continue
                if name in locked and tx.now >= state.until + _delay(transaction, limit, candidate):
                    self._probes.append((candidate, replace(state)))
                    # If its worker dies, another call probes once it must have ended.
                    lasts = candidate.claim.tool.options.timeout + transaction.settings.hook_timeout_seconds
                    state.probe, state.until, state.changed_at = candidate.claim.token, tx.now + lasts, tx.now
                else:
                    stopped.add(candidate)
                    self._stop(transaction, candidate, limit, state)
        breakers.save(tx, locked.values())
        return [candidate for candidate in candidates if candidate not in stopped]

    def finish(self, transaction: Transaction, admitted: Sequence[Candidate]) -> None:
        if self._probes:
            breakers.save(transaction.tx, [state for candidate, state in self._probes if candidate not in admitted])

    def _stop(self, transaction: Transaction, candidate: Candidate, limit: Limit, state: BreakerState) -> None:
        now, starts = transaction.now, candidate.claim.step in (Step.RUN, Step.LIST_ITEMS)
        if _fails(limit) and starts and all(calling_off.may_end(call) for _, call in candidate.calls):
            for turn, call in candidate.calls:
                turn.end(call, State.FAILED, problems.breaker_open(limit.name), now)
                transaction.to_advance[turn] = None
            return
        is_sure = state.until is not None and state.until > now and not state.probe
        at = state.until if is_sure and state.until else now + _LOOK_AGAIN * (5 if state.probe else 1)
        if _fails(limit):  # the calls behind it must still get here, to fail
            self._waiting.aside(transaction, candidate, limit.name, state.name, at, reason="breaker")
        else:
            self._waiting.until(transaction, candidate, limit.name, state.name, at, reason="breaker")


def _fails(limit: Limit) -> bool:
    return limit.breaker is not None and limit.breaker.when_open == "fail"


def _only_reads(candidate: Candidate) -> bool:
    return candidate.claim.step in (Step.POLL, Step.LIST_ITEMS) or candidate.claim.tool.options.effect is Effect.READ


def _delay(transaction: Transaction, limit: Limit, candidate: Candidate) -> float:
    if _fails(limit) or _only_reads(candidate):
        return 0.0
    tools = transaction.registry.catalog.tools.values()
    return _READS_FIRST if any(limit.name in each.limits and each.spec.effect == Effect.READ for each in tools) else 0.0
