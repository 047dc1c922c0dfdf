"""Operators' controls, and the audit trail of their changes."""

from typing import Any, NamedTuple

from sqlalchemy import Text, bindparam, delete, func, insert, select, text

from toolfleet_workers.ledger.schema import NOT_ABOUT_TOKENS, breakers, controls, operations, pauses
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.tools.controls import Control
from toolfleet_workers.tools.registry import Registry

_LOCK = 1919247207
_FLEET = bindparam("of_fleet", type_=Text)
#: The id of the newest operation. Those on tokens change no control, so workers need not hear of them.
VERSION = select(func.max(operations.c.id)).where(operations.c.fleet == _FLEET, text(NOT_ABOUT_TOKENS))
_IN_FORCE = select(*(controls.c[name] for name in Control._fields)).where(controls.c.fleet == _FLEET)


class Operation(NamedTuple):
    id: int
    at: float
    person: str
    action: str
    detail: dict[str, Any]


def refresh(tx: Tx, registry: Registry, version: int | None = None) -> None:
    """Brings the registry's controls up to date. `version` is the newest operation's id, if it has just been read."""
    if version is None:
        version = tx.run(VERSION, of_fleet=registry.name).scalar() or 0
    if version != registry.controls.version:
        registry.controls.replace(version, in_force(tx, registry.name))


def in_force(tx: Tx, fleet: str) -> list[Control]:
    return [Control(*row) for row in tx.run(_IN_FORCE.order_by(controls.c.operation), of_fleet=fleet)]


def record(tx: Tx, fleet: str, person: str, action: str, detail: dict[str, Any]) -> int:
    """Adds to the audit trail, and returns the new id. Operations commit in the order of their ids."""
    if tx.connection.dialect.name == "postgresql":
        tx.run(select(func.pg_advisory_xact_lock(_LOCK)))
    new = insert(operations).values(fleet=fleet, at=tx.now, person=person, action=action, detail=detail)
    return int(tx.run(new.returning(operations.c.id)).scalar_one())


def history(tx: Tx, fleet: str, count: int, of_tokens: bool = False) -> list[Operation]:
    """Returns the newest operations first: those on the controls, or else those on tokens."""
    found = select(*(operations.c[name] for name in Operation._fields)).where(operations.c.fleet == fleet)
    found = found.where(text(f"NOT ({NOT_ABOUT_TOKENS})" if of_tokens else NOT_ABOUT_TOKENS))
    return [Operation(*row) for row in tx.run(found.order_by(operations.c.id.desc()).limit(count))]


def put(tx: Tx, fleet: str, control: Control) -> None:
    remove(tx, fleet, control)
    tx.run(insert(controls).values(fleet=fleet, **control._asdict()))


def remove(tx: Tx, fleet: str, control: Control) -> None:
    same = [controls.c[name] == getattr(control, name) for name in Control._fields[:4]]
    tx.run(delete(controls).where(controls.c.fleet == fleet, *same))


def lift(tx: Tx, fleet: str, limit: str) -> None:
    """Ends the pauses that upstreams have asked of a limit, and closes its breakers."""
    for table in (pauses, breakers):
        tx.run(delete(table).where(table.c.name >= f"{fleet}:{limit}:", table.c.name < f"{fleet}:{limit};"))
