"""Console sessions. Only the digest of a session's secret is stored."""

import hashlib
import secrets
from dataclasses import dataclass

from sqlalchemy import delete, insert, select

from toolfleet_workers.ledger import tokens
from toolfleet_workers.ledger.schema import sessions
from toolfleet_workers.ledger.sql import Clock
from toolfleet_workers.ledger.tokens import Token
from toolfleet_workers.ledger.tx import Tx


@dataclass(frozen=True, slots=True)
class Person:
    """Someone whom an identity provider has vouched for. Each purpose and role holds in each of the tenants."""

    id: str
    purposes: list[str]
    #: None for all.
    tenants: list[str] | None
    roles: list[str]


def begin(tx: Tx, fleet: str, owner: Token | Person, seconds: float) -> str:
    """Opens a session and returns its secret. Expired sessions are deleted on the way."""
    expired = select(sessions.c.digest).where(sessions.c.expires_at < tx.now).with_for_update(skip_locked=True)
    tx.run(delete(sessions).where(sessions.c.digest.in_(expired.correlate(None))))
    secret = secrets.token_hex(32)
    new = insert(sessions).values(digest=_digest(secret), expires_at=tx.now + seconds, fleet=fleet)
    if isinstance(owner, Token):
        tx.run(new.values(token_id=owner.id))
    else:
        rights = {"purposes": owner.purposes, "tenants": owner.tenants, "roles": owner.roles}
        tx.run(new.values(token_id="", holder=owner.id, rights=rights))
    return secret


def owner_of(tx: Tx, fleet: str, secret: str) -> Token | Person | None:
    """Returns None if the session has ended, or its token has."""
    row = tx.run(select(sessions).where(sessions.c.digest == _digest(secret), sessions.c.expires_at > Clock())).first()
    if row and row.holder is not None:
        return Person(row.holder, **row.rights) if row.fleet == fleet else None
    return tokens.with_id(tx, fleet, row.token_id) if row else None


def extend(tx: Tx, secret: str, seconds: float) -> None:
    tx.run(sessions.update().where(sessions.c.digest == _digest(secret)).values(expires_at=tx.now + seconds))


def end(tx: Tx, secret: str) -> None:
    tx.run(delete(sessions).where(sessions.c.digest == _digest(secret)))


def erase(tx: Tx, fleet: str, tenant: str | None, person: str | None) -> None:
    """Deletes the sessions from an identity provider that name the tenant, or that the person has for that tenant."""
    found = select(sessions.c.digest, sessions.c.rights["tenants"]).where(sessions.c.fleet == fleet)
    listed = tx.run(found.where(sessions.c.holder == person if person else sessions.c.holder.is_not(None))).all()
    naming = [digest for digest, tenants in listed if (tenant in tenants if tenants else person)]
    tx.run(delete(sessions).where(sessions.c.digest.in_(naming)))


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()
