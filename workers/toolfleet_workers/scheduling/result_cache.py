"""The part of a transaction that lets identical reads share a result. `lifecycle.caching` has the rules."""

from collections.abc import Collection, Mapping

from toolfleet_contracts import State
from toolfleet_contracts.identity import split_ref
from toolfleet_workers.ledger import cache, turns
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import caching
from toolfleet_workers.lifecycle.records import FORGOTTEN, CallRecord, TurnRecord
from toolfleet_workers.lifecycle.steps import Step

TurnAndCall = tuple[TurnRecord, CallRecord]

#: How long an entry outlasts its result's time, to cover its leader's wait.
_SLACK = 3600


class ResultCache:
    """locked: the turns that the transaction has locked, by identity."""

    def __init__(self, tx: Tx, locked: Mapping[str, TurnRecord]) -> None:
        self._tx = tx
        self._locked = locked
        self._seen: set[CallRecord] = set()
        #: The calls that have been waiting for a leader.
        self.followers: set[CallRecord] = set()
        #: The keys whose followers should look again.
        self.ended: set[str] = set()

    def outdate(self, changed: Collection[TurnRecord]) -> None:
        """A read or a write that names no resource may concern anything, but is held only against its own actor."""
        subjects, actors = set[str](), set[str]()
        for turn in changed:
            for call in turn.changed.values():
                if caching.may_have_written(call):
                    actor, resource = caching.actor_of(turn), call.policy.get("resource")
                    subjects.update([actor, resource] if resource else ())
                    actors.update(() if resource else [actor])
        cache.drop(self._tx, subjects, actors)

    def look_again(self, turn: TurnRecord, call: CallRecord) -> None:
        """Makes a follower due, so that `serve` looks it up."""
        self.followers.add(call)
        self._seen.discard(call)
        turn.plan(call, Step.RUN, self._tx.now)

    def serve(self, changed: Collection[TurnRecord]) -> Collection[TurnRecord]:
        """Looks up the reads that have just become due. Returns the turns in which some have got a result."""
        now, asking = self._tx.now, []
        for turn in changed:
            for call in turn.changed.values():
                if caching.asks(turn, call, now) and call not in self._seen:
                    asking.append((turn, call))
                elif not call.step and "cache_key" in call.policy and "cached_from" not in call.policy:
                    self.ended.add(call.policy["cache_key"])
        self._seen.update(call for _, call in asking)
        served, leaders = dict[TurnRecord, None](), self._leaders(asking)
        failed = {key for key, (_, leader) in leaders.items() if leader.state is State.FAILED}
        leaders |= self._elect(asking, leaders)
        for turn, call in asking:
            ref, leader = leaders.get(key := call.policy["cache_key"], ("", call))
            if caching.has_result(leader, call, now):
                caching.take_result(turn, call, ref, leader, now)
                served[turn] = None
                if call in self.followers:  # there may be more than were woken
                    self.ended.add(key)
            elif key in failed and call in self.followers:
                continue  # they all run now, or a timeout would be waited out once for each
            elif ref and ref != turn.ref(call) and caching.is_on_its_way(leader):
                turn.watch(call, key, turn.created_at, now)
        return served

    def _find(self, ref: str) -> TurnAndCall | None:
        identity, position = split_ref(ref)
        return (turn, turn.calls[position]) if (turn := self._locked.get(identity)) else None

    def _leaders(self, asking: Collection[TurnAndCall]) -> dict[str, tuple[str, CallRecord]]:
        refs = cache.leaders(self._tx, {call.policy["cache_key"] for _, call in asking})
        stored = turns.load_calls(self._tx, [ref for ref in refs.values() if not self._find(ref)])
        return {key: (ref, (self._find(ref) or stored.get(ref, FORGOTTEN))[1]) for key, ref in refs.items()}

    def _elect(
        self, asking: Collection[TurnAndCall], leaders: dict[str, tuple[str, CallRecord]]
    ) -> dict[str, tuple[str, CallRecord]]:
        """Returns the new leader of each key that had none of use. Another worker's call may have got there first."""
        now, outdated, standing = self._tx.now, set[tuple[str, str]](), dict[str, TurnAndCall]()
        for turn, call in asking:
            ref, leader = leaders.get(key := call.policy["cache_key"], (None, call))
            if not ref or not (caching.has_result(leader, call, now) or caching.is_on_its_way(leader)):
                standing.setdefault(key, (turn, call))
                outdated.update([(key, ref)] if ref else ())
        entries = []
        for key, (turn, call) in standing.items():
            actor, until = caching.actor_of(turn), now + call.policy["cache"] + _SLACK
            entries.append(cache.Entry(key, turn.ref(call), actor, call.policy.get("resource", actor), until))
        cache.elect(self._tx, outdated, entries)
        return self._leaders(standing.values())
