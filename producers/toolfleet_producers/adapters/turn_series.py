"""Sends each call once, for frameworks that may group the same calls differently when a run is resumed.

A resumed run hands over only the calls that have no stored result, or only those approved since. So the turns of
one scope (a message, or a run) are numbered from 0, and a call is looked for in them before it joins a new one.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from toolfleet_contracts import Actor, Call, Code, InvalidRequest, NextStep, Result, State, TurnConflict
from toolfleet_contracts.text import digest, storable
from toolfleet_producers.adapters.link import AdapterClient, local_result
from toolfleet_producers.adapters.matching import StoredCall, legacy_turn_name, parsed


@dataclass
class Rest:
    """What became of the response's other calls to the fleet."""

    #: The results of those that went in an earlier turn.
    results: list[Result] = field(default_factory=list)
    #: Those that the framework has finished with: a guardrail or a reviewer answered, or an earlier attempt did.
    absent: list[Call] = field(default_factory=list)
    #: Whether the framework has yet to hand some over.
    late: bool = False


class TurnSeries:
    def __init__(
        self, link: AdapterClient, actor: Actor, conversation: str | int, scope: str | int, name: str, new: bool = False
    ) -> None:
        """`name` is the first turn's. `new`: the scope has only just begun, so the ledger need not be searched."""
        self._link = link
        self._actor = actor
        self._conversation = conversation
        self._scope = scope
        self._name = name
        self._new = new
        #: The calls of each turn that is known to exist, in the turns' order.
        self._turns: list[list[StoredCall]] = []

    async def run(self, calls: list[Call], cut_off: str | None, rest: Rest) -> list[Result]:
        """One result for each call. Raises only `InvalidRequest`, for a turn that was not accepted."""
        results: dict[int, Result] = {}
        try:
            await self._run(calls, cut_off, rest, results)
        except InvalidRequest:
            raise
        except Exception as error:
            unknown = self._link.outage_results(self._actor, calls, error)
            results = dict(enumerate(unknown)) | results
        finally:
            self._new = False
        return [results[place] for place in range(len(calls))]

    async def _run(self, calls: list[Call], cut_off: str | None, rest: Rest, results: dict[int, Result]) -> None:
        taken = None
        while True:
            found = {} if self._new else await self._search([*calls, *rest.absent])
            results |= {place: result for place, result in found.items() if place < len(calls)}
            if not (unsent := {place: call for place, call in enumerate(calls) if place not in found}):
                return
            withheld = any(len(calls) + place not in found for place in range(len(rest.absent)))
            if stop := self._reason_to_stop([*rest.results, *found.values()], withheld, rest.late):
                results |= {place: local_result(call, State.CANCELLED, *stop) for place, call in unsent.items()}
                return
            number, sending = len(self._turns), list(unsent.values())
            try:
                sent = await self._link.run(sending, cut_off, self._actor, self._conversation, self._turn(number))
            except TurnConflict as conflict:
                if not conflict.calls:  # another actor's, who may have sent these very calls
                    raise
                if taken == number:  # a dry run, which a search does not find
                    self._note(number, [])
                taken, self._new = number, False
                continue
            self._note(number, [StoredCall(storable(c.id or ""), storable(c.name, 256), parsed(c)) for c in sending])
            results |= zip(unsent, sent, strict=True)
            return

    async def _search(self, calls: list[Call]) -> dict[int, Result]:
        """The results of those calls that the ledger has, by their place in `calls`."""
        link, actor, conversation = self._link, self._actor, self._conversation
        while handle := await link.find(actor, conversation, self._turn(number := len(self._turns))):
            self._note(number, list(map(StoredCall.of_view, await link.calls_of(actor, handle))))
        free = {(n, position): call for n, turn in enumerate(self._turns) for position, call in enumerate(turn)}
        wanted: dict[str, dict[int, int]] = {}  # by turn, each call's position in it
        for place, call in enumerate(calls):
            if where := next((where for where, stored in free.items() if stored.is_same(call)), None):
                del free[where]
                wanted.setdefault(self._turn(where[0]), {})[place] = where[1]
            else:
                wanted.setdefault(legacy_turn_name(self._scope, call), {})[place] = 0
        handles = await asyncio.gather(*(link.find(actor, conversation, turn) for turn in wanted))
        found: dict[int, Result] = {}
        for handle, positions in zip(handles, wanted.values(), strict=True):
            if handle:
                results = await link.results(handle)
                found |= {place: results[position] for place, position in positions.items()}
        return found

    def _reason_to_stop(
        self, others: Sequence[Result], withheld: bool, late: bool
    ) -> tuple[Code, str, NextStep] | None:
        """The turn's rules, applied to calls of the same response that the fleet does not see in this turn."""
        merge = self._link.merge
        if any(result.status is State.UNKNOWN for result in others):
            message = "It had to follow another call, whose outcome is unknown. This call changed nothing."
            return Code.BEHIND_UNKNOWN, message, NextStep.ASK_USER
        if (merge.atomic or merge.name == "fail_fast") and (withheld or any(result.is_error for result in others)):
            message = "Another call of the same response did not go through. This call changed nothing."
            return Code.SIBLING_FAILED, message, NextStep.ASK_USER
        if merge.atomic and late:
            message = "These calls must succeed together, but could not all be started. This call changed nothing."
            return Code.CANCELLED, message, NextStep.ASK_USER
        return None

    def _turn(self, number: int) -> str:
        return digest(self._name, str(number)) if number else self._name

    def _note(self, number: int, calls: list[StoredCall]) -> None:
        if number == len(self._turns):  # an agent that shares the tools may have noted it meanwhile
            self._turns.append(calls)
