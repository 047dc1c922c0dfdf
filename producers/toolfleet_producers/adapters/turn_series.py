"""Sends each call once, for frameworks that may group the same calls differently when a run is resumed.

A resumed run hands over only the calls that have no stored result, or only those approved since. So the turns of
one scope (a message, or a run) are numbered from 0, and a call is looked for in them before it joins a new one.
"""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from toolfleet_contracts import Actor, Call, Code, InvalidRequest, Result, State, TurnConflict
from toolfleet_contracts.text import digest
from toolfleet_producers.adapters.link import AdapterClient, unconfirmed
from toolfleet_producers.adapters.matching import StoredCall, legacy_turn_name, match, unless_secret_differs
from toolfleet_producers.adapters.response import Response
from toolfleet_producers.handle import AsyncHandle


@dataclass(frozen=True)
class Scope:
    """The message or the run that a series of turns belongs to."""

    conversation: str | int
    id: str | int
    first_turn: str
    #: True for a message, where a known id with other arguments is an edit. In a run it is another response's call.
    is_message: bool = False
    #: Whether a call that comes again under its id is sure to have the same secrets.
    secrets_are_fixed: bool = False

    def turn(self, number: int) -> str:
        return digest(self.first_turn, str(number)) if number else self.first_turn


class _StoredTurn(NamedTuple):
    calls: list[StoredCall]
    #: None for a turn that this process sent.
    handle: AsyncHandle | None = None


class TurnSeries:
    def __init__(self, actor: Actor, scope: Scope, send_first: bool = False) -> None:
        """send_first: try the first turn's name without searching the ledger, which saves requests for a new message.

        It must be False if an earlier attempt may have sent the calls under another name.
        """
        self._actor = actor
        self._scope = scope
        self._send_first = send_first
        #: The turns that are known to exist, in order.
        self._turns: list[_StoredTurn] = []
        #: The turns that this process is sending, by number. The ledger may not have them yet.
        self._sending: dict[int, list[Call]] = {}

    async def run(self, link: AdapterClient, response: Response) -> dict[int, Result]:
        """A result for each ready call. Raises only `InvalidRequest`, for a turn that was not accepted."""
        try:
            await self._run(link, response)
        except InvalidRequest:
            raise
        except Exception as error:
            calls = response.unanswered()
            response.results |= zip(calls, link.outage_results(self._actor, list(calls.values()), error), strict=True)
        return {place: response.results[place] for place in sorted(response.ready)}

    async def _run(self, link: AdapterClient, response: Response) -> None:
        search, self._send_first, conflicting = not self._send_first, False, None
        while True:
            if search:
                await self._list_turns(link)
            number = len(self._turns)
            await self._prepare(link, response, search)
            search = True
            if not (calls := response.unanswered()):
                return
            if number != len(self._turns) or number in self._sending:
                await asyncio.sleep(0.005)  # another agent of the run has taken this number, perhaps for these calls
                continue
            self._sending[number] = sent = list(calls.values())
            try:
                name = (self._scope.conversation, self._scope.turn(number))
                turn = await link.run(sent, response.cut_off, self._actor, *name)
            except TurnConflict as conflict:
                if not conflict.calls:  # the turn is another actor's, who may have sent these very calls
                    raise
                if conflicting == number:  # the turn is a dry run, which a search does not find
                    self._add(number, _StoredTurn([]))
                conflicting = number
                continue
            finally:
                del self._sending[number]
            self._add(number, _StoredTurn([] if link.options.get("dry_run") else list(map(StoredCall.of_call, sent))))
            response.results |= zip(calls, turn.results, strict=True)
            return

    async def _prepare(self, link: AdapterClient, response: Response, search: bool) -> None:
        """Answers the calls that must not be sent."""
        if search:
            await self._find_results(link, response)
        if response.unanswered() and (response.results or response.skipped or response.late):
            specs = link.last_specs(self._actor) or await link.specs(self._actor)
            response.answer_duplicates(specs)
            response.cancel_if_stopped(link.merge, specs)

    async def _list_turns(self, link: AdapterClient) -> None:
        scope = self._scope
        while handle := await link.find(self._actor, scope.conversation, scope.turn(number := len(self._turns))):
            stored = list(map(StoredCall.of_view, await link.calls_of(self._actor, handle)))
            sent = self._sending.get(number, [])
            if len(sent) == len(stored) and all(map(StoredCall.may_be, stored, sent)):
                stored = list(map(StoredCall.of_call, sent))
            self._add(number, _StoredTurn(stored, handle))

    async def _find_results(self, link: AdapterClient, response: Response) -> None:
        """Newest turn first, because an edited call's turn comes after the one that it replaces."""
        scope, results = self._scope, response.results
        for number, turn in reversed(list(enumerate(self._turns))):
            if not response.unanswered():
                return
            if any(stored.has_id_of(call) for stored in turn.calls for call in self._missing(response).values()):
                name = scope.turn(number)
                handle = turn.handle or await link.client.attach(
                    actor=self._actor, conversation=scope.conversation, turn=name
                )
                await self._take_results(link, response, handle, turn.calls)
        missing = self._missing(response)
        legacy = (link.find(self._actor, scope.conversation, legacy_turn_name(scope.id, c)) for c in missing.values())
        for place, found in zip(missing, await asyncio.gather(*legacy), strict=True):
            if found:
                results[place] = (await link.wait_for(found)).results[0]

    async def _take_results(
        self, link: AdapterClient, response: Response, handle: AsyncHandle, stored: list[StoredCall]
    ) -> None:
        found, missing = await match(link, self._actor, handle, stored, response.calls), self._missing(response)
        # The version from before an edit must not stay open for approval. The calls that this cancels are sent anew.
        edited = self._scope.is_message and bool(found.changed & response.ready)
        if edited:
            await handle.cancel()
        if not (found.same | found.undecided).keys() & missing.keys():
            return
        results = (await link.wait_for(handle)).results
        for place, call in missing.items():
            position = found.same.get(place, found.undecided.get(place))
            if position is None or (edited and _was_cancelled(results[position])):
                continue
            if place in found.undecided:
                response.results[place] = unconfirmed(call.id or "", call.name)
            elif self._scope.secrets_are_fixed:
                response.results[place] = results[position]
            else:
                response.results[place] = unless_secret_differs(results[position], stored[position])

    def _missing(self, response: Response) -> dict[int, Call]:
        return {place: call for place, call in response.calls.items() if place not in response.results}

    def _add(self, number: int, turn: _StoredTurn) -> None:
        if number == len(self._turns):  # another agent of the run may have added it meanwhile
            self._turns.append(turn)


def _was_cancelled(result: Result) -> bool:
    return result.status is State.CANCELLED and result.code == Code.CANCELLED
