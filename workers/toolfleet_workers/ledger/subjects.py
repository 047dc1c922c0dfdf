"""Finding all that the ledger has about a person, a conversation or a tenant.

Nothing indexes who has decided on a call, so every turn is looked at, a range of ids at a time.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import Text, cast, delete, func, or_, select, update

from toolfleet_contracts import Code
from toolfleet_contracts.identity import make_ref
from toolfleet_contracts.states import FINAL
from toolfleet_workers.ledger import sessions as stored_sessions
from toolfleet_workers.ledger import turns as stored_turns
from toolfleet_workers.ledger.controls import in_force
from toolfleet_workers.ledger.forgetting import IS_MARKED
from toolfleet_workers.ledger.schema import bad_messages, calls, events, operations, sessions, tokens, turns
from toolfleet_workers.ledger.steps import HEADS, Head, of_fleet
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.lifecycle.anonymity import ERASED

_IDS_AT_ONCE = 2000


class Subject(NamedTuple):
    """With neither an actor nor a conversation, it is the whole tenant. With both, it is their turns in that one."""

    tenant: str | None
    actor: str | None = None
    conversation: str | None = None

    @property
    def person(self) -> str | None:
        """Who is meant wherever they appear, also as an approver."""
        return None if self.conversation else self.actor

    @property
    def name(self) -> str:
        return self.conversation or self.actor or self.tenant or ""

    @property
    def kind(self) -> str:
        return "conversation" if self.conversation else "actor" if self.actor else "tenant" if self.tenant else "fleet"


def ranges(tx: Tx) -> list[tuple[int, int]]:
    """Returns ranges of ids that cover all turns, oldest first. Each includes its start and not its end."""
    found, end = [], 0
    while start := tx.run(select(func.min(turns.c.id)).where(turns.c.id >= end)).scalar():  # deleting leaves wide gaps
        found.append((start, end := start + _IDS_AT_ONCE))
    return found


def own_turns(tx: Tx, fleet: str, subject: Subject, ids: tuple[int, int], before: float | None = None) -> list[Head]:
    found = HEADS.where(*_within(fleet, ids), *_of(subject)).order_by(turns.c.id)
    return [Head.of(row) for row in tx.run(found if before is None else found.where(turns.c.closed_at < before))]


def decided_turns(tx: Tx, fleet: str, subject: Subject, ids: tuple[int, int]) -> list[Head]:
    """Returns other people's turns that have the person's name or words."""
    if not (person := subject.person):
        return []
    others = (*_within(fleet, ids), turns.c.tenant == subject.tenant, turns.c.actor_id != person)
    spellings = [cast(events.c.entries, Text).contains(each, autoescape=True) for each in _as_json(person)]
    trail = select(turns.c.id, events.c.entries).where(*others, events.c.turn_id == turns.c.id, or_(*spellings))
    found = {id for id, entries in tx.run(trail) for *_, detail in entries if detail and detail.get("by") == person}
    repeats = select(turns.c.id, calls.c.duplicate_of).where(*others, calls.c.turn_id == turns.c.id)
    denied = tx.run(repeats.where(calls.c.code == Code.APPROVAL_DENIED.value, calls.c.duplicate_of.is_not(None))).all()
    originals = stored_turns.load_calls(tx, {ref for _, ref in denied})
    found |= {id for id, ref in denied if ref not in originals or originals[ref][1].approver in (person, ERASED)}
    return [Head.of(row) for row in tx.run(HEADS.where(turns.c.id.in_(found)))] if found else []


def lock(tx: Tx, heads: list[Head]) -> list[Head]:
    """Locks the turns, in the order in which workers do, and returns them as they are now."""
    # Not by id: SQLite gives a deleted turn's id to a new one.
    found = HEADS.where(turns.c.identity.in_([head.identity for head in heads]))
    found = found.order_by(turns.c.identity).with_for_update()
    return [Head.of(row) for row in tx.run(found)] if heads else []


def still_marked(tx: Tx, fleet: str, subject: Subject) -> Iterator[tuple[str, bool, bool]]:
    """Yields each turn that awaits the subject's erasure: its identity, and whether it is their own and is closed."""
    columns = (turns.c.identity, turns.c.actor_id, turns.c.erasing, turns.c.closed_at)
    scope = subject._replace(actor=None) if subject.person else subject
    marked = select(*columns).where(turns.c.fleet == fleet, IS_MARKED, turns.c.parent.is_(None), *_of(scope))
    for identity, actor, people, closed_at in tx.run(marked.order_by(turns.c.id)).all():
        if (subject.person or actor) in people:
            yield identity, actor == (subject.person or actor), closed_at is not None


def open_calls(tx: Tx, identities: list[str], most: int) -> list[dict[str, str]]:
    found = select(turns.c.identity, calls.c.position, calls.c.tool, calls.c.state).where(
        turns.c.identity.in_(identities[:most]),
        calls.c.turn_id == turns.c.id,
        calls.c.state.not_in(list(FINAL)) | calls.c.step.is_not(None) | (calls.c.undo == "unknown"),
    )
    listed = tx.run(found.order_by(turns.c.id, calls.c.position).limit(most))
    return [
        {"ref": make_ref(identity, position), "tool": tool, "state": state}
        for identity, position, tool, state in listed
    ]


def erase_from_small_tables(tx: Tx, fleet: str, subject: Subject) -> tuple[int, int]:
    """Returns how many switches and tokens still name the subject. Removing those would change what others may do."""
    # A dead letter may have the name escaped in any way, so its longest run of plain characters stands for it.
    plain = max(re.findall("[A-Za-z0-9]*", subject.name), key=len)
    letters = update(bad_messages).where(bad_messages.c.fleet == fleet, bad_messages.c.body.contains(plain))
    tx.run(letters.values(body=""))
    _erase_from_operations(tx, fleet, subject)
    if subject.conversation:
        return 0, 0
    stored_sessions.erase(tx, fleet, subject.tenant, subject.actor)
    switches = [
        each for each in in_force(tx, fleet) if each.tenant == subject.tenant and subject.actor in (None, each.actor)
    ]
    return len(switches), _erase_tokens(tx, fleet, subject)


def _erase_tokens(tx: Tx, fleet: str, subject: Subject) -> int:
    found = select(tokens.c.id, tokens.c.tenants).where(tokens.c.fleet == fleet)
    listed = tx.run(found.where(tokens.c.holder == subject.actor) if subject.actor else found).all()
    naming = {id: tenants for id, tenants in listed if (subject.tenant in tenants if tenants else subject.actor)}
    only_theirs = [id for id, tenants in naming.items() if tenants == [subject.tenant]]
    tx.run(delete(sessions).where(sessions.c.token_id.in_(only_theirs)))
    tx.run(delete(tokens).where(tokens.c.id.in_(only_theirs)))
    return len(naming) - len(only_theirs)


def _erase_from_operations(tx: Tx, fleet: str, subject: Subject) -> None:
    spellings = [cast(operations.c.detail, Text).contains(each, autoescape=True) for each in _as_json(subject.tenant)]
    found = select(operations.c.id, operations.c.person, operations.c.detail)
    for id, person, detail in tx.run(found.where(operations.c.fleet == fleet, or_(*spellings))).all():
        if subject.tenant in (detail.get("tenant"), *detail.get("tenants", ())):
            changed, by = _without(subject, detail), ERASED if person == subject.person else person
            if (changed, by) != (detail, person) or subject.name in detail.get("reason", ""):
                changed.pop("reason", None)
                tx.run(update(operations).where(operations.c.id == id).values(person=by, detail=changed))


def _without(subject: Subject, detail: dict[str, Any]) -> dict[str, Any]:
    if subject.conversation:
        return detail | {"conversation": ERASED} if detail.get("conversation") == subject.conversation else detail
    if subject.actor:
        return detail | {name: ERASED for name in ("actor", "holder") if detail.get(name) == subject.actor}
    tenants = [ERASED if each == subject.tenant else each for each in detail.get("tenants", ())]
    names = ["tenant", "actor", "conversation", *(["holder"] if set(tenants) == {ERASED} else [])]
    return detail | {name: ERASED for name in names if name in detail} | ({"tenants": tenants} if tenants else {})


def _within(fleet: str, ids: tuple[int, int]) -> tuple[Any, ...]:
    return of_fleet(fleet), turns.c.id >= ids[0], turns.c.id < ids[1]


def _of(subject: Subject) -> list[Any]:
    equal = zip((turns.c.tenant, turns.c.actor_id, turns.c.conversation), subject, strict=True)
    return [column == value for column, value in equal if value is not None]


def _as_json(name: str | None) -> set[str]:
    return {json.dumps(name), json.dumps(name, ensure_ascii=False)}
