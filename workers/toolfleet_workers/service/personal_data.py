"""Erasing and exporting what the ledger has about a person, a conversation or a tenant. Every method blocks."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from toolfleet_contracts import InvalidRequest
from toolfleet_contracts.text import storable
from toolfleet_workers.ledger import audit, cache, controls, encryption, forgetting, subjects, turns
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.errors import LedgerBlocked
from toolfleet_workers.ledger.steps import Head, in_parts, in_steps
from toolfleet_workers.ledger.subjects import Subject
from toolfleet_workers.ledger.tokens import Purpose
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle import caching
from toolfleet_workers.lifecycle.anonymity import ERASED
from toolfleet_workers.service.caller import Caller
from toolfleet_workers.service.queries import Queries
from toolfleet_workers.settings import Settings
from toolfleet_workers.tools.registry import Registry

T = TypeVar("T")

_CALLS_NAMED = 100
#: A worker may be waiting for a lock that this holds, so it gives way quickly and tries again.
_LOCK_WAIT, _TRIES = 0.2, 100


@dataclass
class Erasure:
    #: The subject's own turns that were deleted, and other people's turns that their name was taken out of.
    turns: int = 0
    decisions: int = 0
    #: The turns that workers will erase later: once their calls have ended, and once their results are delivered.
    open_turns: int = 0
    undelivered_turns: int = 0
    #: The first of the calls that keep those turns open.
    open_calls: list[dict[str, str]] = field(default_factory=list)
    #: The switches in force that name the subject, and their tokens that cover other tenants too. These stay.
    switches: int = 0
    tokens: int = 0


class PersonalData:
    def __init__(self, database: Database, registry: Registry, settings: Settings, caller: Caller) -> None:
        caller.require(Purpose.PRIVACY)
        database.query(encryption.require_keys, registry.name, settings.keyring)
        self._database = database
        self._fleet = registry.name
        self._caller = caller
        self._queries = Queries(database, registry, caller)

    def erase(self, subject: Subject, reason: str = "", dry_run: bool = False) -> Erasure:
        """It is safe to repeat, also after an interruption. A dry run only counts the turns."""
        if not subject.tenant:
            raise InvalidRequest("Name the tenant to erase from.")
        self._caller.require_scope(subject.tenant, subject.actor or subject.conversation)
        database, fleet, done = self._database, self._fleet, Erasure()
        if not dry_run:
            done.switches, done.tokens = self._commit(partial(self._begin, subject, reason))
        for ids in reversed(database.query(subjects.ranges)):
            # The items of a bulk call go with that call.
            own = [head for head in database.query(subjects.own_turns, fleet, subject, ids) if not head.parent]
            decided = database.query(subjects.decided_turns, fleet, subject, ids)
            done.turns, done.decisions = done.turns + len(own), done.decisions + len(decided)
            for heads in () if dry_run else in_steps(own + decided):
                self._commit(partial(self._mark, subject, heads))
        if dry_run:
            return done
        after, more = 0, True
        while more:
            _, after = self._commit(partial(forgetting.erase_marked, fleet=fleet, after=after, wait=True))
            more = bool(after)
        self._count_what_is_left(subject, done)
        database.scrub()
        return done

    def export(self, subject: Subject, days: float | None = None) -> Iterator[dict[str, Any]]:
        """Returns each call with its whole output and its audit trail, oldest first.

        days: only the turns that were closed at least this long ago.
        """
        self._caller.require_scope(subject.tenant, subject.actor or subject.conversation)
        with self._database.transaction() as tx:
            self._record("export", subject, "", tx)
            return self._exported(subject, None if days is None else tx.now - days * 86400)

    def _exported(self, subject: Subject, before: float | None) -> Iterator[dict[str, Any]]:
        database = self._database
        for ids in database.query(subjects.ranges):
            own = database.query(subjects.own_turns, self._fleet, subject, ids, before)
            for heads in (part for step in in_steps(own) for part in database.query(in_parts, step)):
                loaded = database.query(turns.load, self._fleet, [head.identity for head in heads])
                for turn in sorted(loaded, key=lambda turn: turn.id):
                    trail: list[list[dict[str, Any]]] = [[] for _ in turn.calls]
                    for at, position, what, detail in database.query(audit.history, turn):
                        trail[position].append({"at": at.isoformat(), "what": what, **detail})
                    for call, history in zip(turn.calls, trail, strict=True):
                        view = self._queries.with_whole_output(turn, call)
                        yield view.to_dict() | {"item_of": turn.parent, "history": history}

    def _begin(self, subject: Subject, reason: str, tx: Tx) -> tuple[int, int]:
        left = subjects.erase_from_small_tables(tx, self._fleet, subject)
        self._record("erase", subject, reason, tx)
        return left

    def _record(self, action: str, subject: Subject, reason: str, tx: Tx) -> None:
        """The audit trail says what kind of subject it was, and never which."""
        detail = {
            "of": subject.kind,
            "tenant": subject.tenant if subject.kind != "tenant" else None,
            "reason": storable(reason.replace(subject.name, ERASED) if subject.name else reason, 2000),
        }
        person = ERASED if action == "erase" and self._caller.id == subject.person else self._caller.id
        controls.record(tx, self._fleet, person, action, {name: value for name, value in detail.items() if value})

    def _mark(self, subject: Subject, heads: list[Head], tx: Tx) -> None:
        people = {head: [subject.person or head.actor_id] for head in subjects.lock(tx, heads)}
        forgetting.mark(tx, people)
        cache.drop(
            tx, (), {caching.name_of_actor(self._fleet, subject.tenant or "", name) for (name,) in people.values()}
        )

    def _count_what_is_left(self, subject: Subject, done: Erasure) -> None:
        with self._database.direct() as tx:
            left = list(subjects.still_marked(tx, self._fleet, subject))
            still_open = [identity for identity, _, is_closed in left if not is_closed]
            done.open_calls = subjects.open_calls(tx, still_open, _CALLS_NAMED)
        own = sum(is_own for _, is_own, _ in left)
        done.turns, done.decisions = max(done.turns - own, 0), max(done.decisions - len(left) + own, 0)
        done.open_turns, done.undelivered_turns = len(still_open), len(left) - len(still_open)

    def _commit(self, work: Callable[[Tx], T]) -> T:
        tries = 0
        while True:
            try:
                with self._database.transaction(large=True, lock_wait=_LOCK_WAIT) as tx:
                    return work(tx)
            except LedgerBlocked:
                if (tries := tries + 1) == _TRIES:
                    raise
                time.sleep(0.05)
