"""Applies a turn's rules across the several turns that one model response may be split into.

A worker sees one turn at a time, so it cannot merge duplicates or stop after a failure across them.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from toolfleet_contracts import Call, Code, NextStep, Result, State, ToolSpec
from toolfleet_contracts.merge import Merge
from toolfleet_producers.adapters.link import local_result
from toolfleet_producers.adapters.matching import parsed

#: A worker that rejects a call for these reasons has already compared it with the turn's other writes.
_REFUSED_APPROVAL = (Code.APPROVAL_DENIED, Code.APPROVAL_EXPIRED)


@dataclass
class Response:
    """The calls of one model response, by position, and how far the framework has got with each."""

    calls: dict[int, Call]
    #: The calls to answer now.
    ready: set[int]
    #: Why the response is incomplete, if it is.
    cut_off: str | None = None
    #: The results so far.
    results: dict[int, Result] = field(default_factory=dict)
    #: The calls that the framework has finished with: a guardrail, a reviewer or an earlier attempt answered them.
    skipped: set[int] = field(default_factory=set)
    #: The calls that the framework has yet to hand over.
    late: set[int] = field(default_factory=set)

    def unanswered(self) -> dict[int, Call]:
        return {place: self.calls[place] for place in sorted(self.ready - self.results.keys())}

    def answer_duplicates(self, specs: Mapping[str, ToolSpec]) -> None:
        """Identical writes with no other write between them run once, so those without a result share the first's."""

        def counts(place: int) -> bool:
            spec, result = specs.get(self.calls[place].name), self.results.get(place)
            if not spec or spec.effect == "read":
                return False
            if result:
                return result.status is not State.REJECTED or result.code in _REFUSED_APPROVAL
            return place in self.ready

        def action(place: int) -> object:
            call = self.calls[place]
            spec, given = specs.get(call.name), parsed(call)
            if not spec or spec.repeatable or spec.effect == "read" or given is None:
                return place  # equal to no other call
            fields = spec.parameters.get("properties", {}).items()
            defaults = {name: each["default"] for name, each in fields if isinstance(each, dict) and "default" in each}
            return call.name, defaults | given

        for _, group in itertools.groupby(filter(counts, sorted(self.calls)), action):
            places = list(group)
            if first := next((self.results[place] for place in places if place in self.results), None):
                for place in places:
                    update = {"call_id": self.calls[place].id or "", "duplicate": True}
                    self.results.setdefault(place, first.model_copy(update=update))
        # A duplicate that an earlier attempt answered here is in no turn, but no guardrail has stopped it.
        answered = list(map(action, self.results))
        self.skipped = {place for place in self.skipped if action(place) not in answered}

    def cancel_if_stopped(self, merge: Merge, specs: Mapping[str, ToolSpec]) -> None:
        """Cancels the unanswered calls if one turn with all of the response's calls would not have run them."""
        skipped = any(self.calls[place].name in specs for place in self.skipped - self.results.keys())
        results = self.results.values()
        if any(result.status is State.UNKNOWN for result in results):
            code, reason = Code.BEHIND_UNKNOWN, "It had to follow another call, whose outcome is unknown."
        elif (merge.atomic or merge.name == "fail_fast") and (skipped or any(result.is_error for result in results)):
            code, reason = Code.SIBLING_FAILED, "Another call of the same response did not go through."
        elif merge.atomic and any(self.calls[place].name in specs for place in self.late):
            code, reason = Code.CANCELLED, "These calls must succeed together, but could not all be started."
        else:
            return
        for place, call in self.unanswered().items():
            message = f"{reason} This call changed nothing."
            self.results[place] = local_result(call, State.CANCELLED, code, message, NextStep.ASK_USER)
