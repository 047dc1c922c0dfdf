"""The tokens that open the HTTP server.

Only digests are stored. A secret is 256 random bits, so a fast hash is as good as a slow one.
"""

import hashlib
import secrets
from collections.abc import Collection
from dataclasses import dataclass, fields
from enum import StrEnum

from sqlalchemy import insert, or_, select, update

from toolfleet_contracts import InvalidRequest, NotAllowed, NotFound
from toolfleet_contracts.text import storable
from toolfleet_workers.ledger import controls
from toolfleet_workers.ledger.schema import tokens
from toolfleet_workers.ledger.sql import Clock
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.tools.limit import interval_of


class Purpose(StrEnum):
    SUBMIT = "submit"
    APPROVE = "approve"
    VIEW = "view"
    #: Use `/mcp` and nothing else, as the one actor that the holder, the tenant and the roles make up.
    MCP = "mcp"
    #: Use switches, change limits and cancel waiting calls, and read no call.
    OPERATE = "operate"
    #: Erase and export people's data.
    PRIVACY = "privacy"


@dataclass(frozen=True, slots=True)
class Token:
    #: The id names the token in lists and logs. It is not a secret.
    id: str
    #: A service's name, or a person's id as their own turns would carry it.
    holder: str
    purpose: str
    #: The tenants that the token covers, or None for all of them.
    tenants: list[str] | None
    #: The holder's own roles, with which they approve or call tools at `/mcp`.
    roles: list[str]
    created_at: float
    expires_at: float | None
    revoked_at: float | None
    #: For a token that submits: the roles that it may claim for actors, or None for any.
    actor_roles: list[str] | None = None
    #: How many requests it may make, such as "100/min", or None for any number.
    rate: str | None = None

    def covers(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants


_ALL = select(*(tokens.c[field.name] for field in fields(Token)))
_LIVE = _ALL.where(tokens.c.revoked_at.is_(None), or_(tokens.c.expires_at.is_(None), tokens.c.expires_at > Clock()))
_CONFLICTING_PURPOSE = {Purpose.SUBMIT: Purpose.APPROVE, Purpose.APPROVE: Purpose.SUBMIT}
#: Goes before the digest of a token that may not read, or that has `actor_roles` or a rate.
#: A server of 0.1.0 would not hold such a token to its bounds, and so must not find it.
_MARK = "narrow:"


def issue(
    tx: Tx,
    fleet: str,
    holder: str,
    purpose: Purpose,
    tenants: Collection[str] | None,
    roles: Collection[str] = (),
    seconds: float | None = None,
    *,
    by: str,
    actor_roles: Collection[str] | None = None,
    rate: str | None = None,
) -> tuple[Token, str]:
    """Create a token, and return it with its secret. The secret is not stored, so it cannot be shown again.

    by: who gives it, for the audit trail.
    """
    if actor_roles is not None and purpose is not Purpose.SUBMIT:
        raise InvalidRequest("Only a token that submits names actors, so only it can be bound to their roles.")
    if rate is not None:
        try:
            interval_of(rate)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
    if purpose is Purpose.MCP and len(set(tenants or ())) != 1:
        raise InvalidRequest("A token for MCP names one actor, so it takes exactly one tenant.")
    token = Token(
        id=secrets.token_hex(6),
        holder=holder,
        purpose=purpose.value,
        tenants=None if tenants is None else sorted(set(tenants)),
        roles=sorted(set(roles)),
        created_at=tx.now,
        expires_at=None if seconds is None else tx.now + seconds,
        revoked_at=None,
        actor_roles=None if actor_roles is None else sorted(set(actor_roles)),
        rate=rate,
    )
    # This comes first, because its lock keeps a rival token from being issued at the same moment.
    _audit(tx, fleet, by, "create_token", token)
    rivals = _LIVE.where(
        tokens.c.fleet == fleet, tokens.c.holder == holder, tokens.c.purpose == _CONFLICTING_PURPOSE.get(purpose)
    )
    for rival in (Token(*row) for row in tx.run(rivals).all()):
        if tenants is None or any(map(rival.covers, tenants)):
            raise NotAllowed(
                f"{holder} holds the {rival.purpose} token {rival.id} for the same tenant. Whoever submits can name "
                "any actor, so with both they could approve their own calls."
            )
    secret = f"tf_{token.id}_{secrets.token_hex(32)}"
    row = {field.name: getattr(token, field.name) for field in fields(Token)}
    is_narrow = purpose in (Purpose.MCP, Purpose.OPERATE, Purpose.PRIVACY) or actor_roles is not None or rate
    mark = _MARK if is_narrow else ""
    tx.run(insert(tokens), digest=mark + _digest(secret), fleet=fleet, **row)
    return token, secret


def find(tx: Tx, fleet: str, secret: str) -> Token | None:
    """The token with this secret, unless it is revoked or has expired."""
    digest = _digest(secret)
    matches = or_(tokens.c.digest == digest, tokens.c.digest == _MARK + digest)
    row = tx.run(_LIVE.where(tokens.c.fleet == fleet, matches)).first()
    return Token(*row) if row else None


def listing(tx: Tx, fleet: str) -> list[Token]:
    return [Token(*row) for row in tx.run(_ALL.where(tokens.c.fleet == fleet).order_by(tokens.c.created_at))]


def revoke(tx: Tx, fleet: str, token_id: str, *, by: str) -> None:
    """Revoking a token again changes nothing. by: who revokes it, for the audit trail."""
    named = (tokens.c.fleet == fleet, tokens.c.id == storable(token_id))
    if not (row := tx.run(_ALL.where(*named)).first()):
        # The message does not quote the id, in case the secret was passed by mistake.
        raise NotFound("There is no token with this id. `toolfleet tokens list` shows the ids.")
    if tx.run(update(tokens).where(*named, tokens.c.revoked_at.is_(None)).values(revoked_at=tx.now)).rowcount:
        _audit(tx, fleet, by, "revoke_token", Token(*row))


def _audit(tx: Tx, fleet: str, by: str, action: str, token: Token) -> None:
    """What is not bounded is left out, so a token without `tenants` is for all."""
    told = ("holder", "purpose", "tenants", "roles", "actor_roles", "rate", "expires_at")
    bounds = {name: value for name in told if (value := getattr(token, name)) is not None}
    controls.record(tx, fleet, by, action, {"token": token.id} | bounds)


def with_id(tx: Tx, fleet: str, token_id: str) -> Token | None:
    """The token with this id, unless it is revoked or has expired."""
    row = tx.run(_LIVE.where(tokens.c.fleet == fleet, tokens.c.id == token_id)).first()
    return Token(*row) if row else None


def held_by(tx: Tx, fleet: str, holder: str, purpose: Purpose) -> list[Token]:
    found = _LIVE.where(tokens.c.fleet == fleet, tokens.c.holder == holder, tokens.c.purpose == purpose)
    return [Token(*row) for row in tx.run(found)]


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()
