"""Who may use the HTTP server: tokens, and the console sessions that are opened with them.

Only digests are stored. A secret is 256 random bits, so a fast hash is as good as a slow one.
"""

import hashlib
import secrets
from collections.abc import Collection
from dataclasses import dataclass, fields
from enum import StrEnum

from sqlalchemy import delete, func, insert, or_, select, update

from toolfleet_contracts import InvalidRequest, NotAllowed, NotFound
from toolfleet_contracts.text import storable
from toolfleet_workers.ledger.schema import sessions, tokens
from toolfleet_workers.ledger.sql import Clock
from toolfleet_workers.ledger.tx import Tx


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
    roles: list[str]
    created_at: float
    expires_at: float | None
    revoked_at: float | None

    def covers(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants


_ALL = select(*(tokens.c[field.name] for field in fields(Token)))
_LIVE = _ALL.where(tokens.c.revoked_at.is_(None), or_(tokens.c.expires_at.is_(None), tokens.c.expires_at > Clock()))
_CONFLICTING_PURPOSE = {Purpose.SUBMIT: Purpose.APPROVE, Purpose.APPROVE: Purpose.SUBMIT}
#: Goes before the digest of a token that may not read.
#: A server of 0.1.0 lets a token of any purpose read, and so must not find these.
_MARK = "narrow:"


def issue(
    tx: Tx,
    fleet: str,
    holder: str,
    purpose: Purpose,
    tenants: Collection[str] | None,
    roles: Collection[str] = (),
    seconds: float | None = None,
) -> tuple[Token, str]:
    """Create a token, and return it with its secret. The secret is not stored, so it cannot be shown again."""
    if purpose is Purpose.MCP and len(set(tenants or ())) != 1:
        raise InvalidRequest("A token for MCP names one actor, so it takes exactly one tenant.")
    rivals = _LIVE.where(
        tokens.c.fleet == fleet, tokens.c.holder == holder, tokens.c.purpose == _CONFLICTING_PURPOSE.get(purpose)
    )
    for rival in (Token(*row) for row in tx.run(rivals).all()):
        if tenants is None or any(map(rival.covers, tenants)):
            raise NotAllowed(
                f"{holder} holds the {rival.purpose} token {rival.id} for the same tenant. Whoever submits can name "
                "any actor, so with both they could approve their own calls."
            )
    token = Token(
        id=secrets.token_hex(6),
        holder=holder,
        purpose=purpose.value,
        tenants=None if tenants is None else sorted(set(tenants)),
        roles=sorted(set(roles)),
        created_at=tx.now,
        expires_at=None if seconds is None else tx.now + seconds,
        revoked_at=None,
    )
    secret = f"tf_{token.id}_{secrets.token_hex(32)}"
    row = {field.name: getattr(token, field.name) for field in fields(Token)}
    mark = _MARK if purpose in (Purpose.MCP, Purpose.OPERATE, Purpose.PRIVACY) else ""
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


def revoke(tx: Tx, fleet: str, token_id: str) -> None:
    named = update(tokens).where(tokens.c.fleet == fleet, tokens.c.id == storable(token_id))
    if not tx.run(named.values(revoked_at=func.coalesce(tokens.c.revoked_at, tx.now))).rowcount:
        # The message does not quote the id, in case the secret was passed by mistake.
        raise NotFound("There is no token with this id. `toolfleet tokens list` shows the ids.")


def open_session(tx: Tx, token: Token, seconds: float) -> str:
    """Open a console session and return its secret. Expired sessions are deleted on the way."""
    expired = select(sessions.c.digest).where(sessions.c.expires_at < tx.now).with_for_update(skip_locked=True)
    tx.run(delete(sessions).where(sessions.c.digest.in_(expired.correlate(None))))
    secret = secrets.token_hex(32)
    tx.run(insert(sessions), digest=_digest(secret), token_id=token.id, expires_at=tx.now + seconds)
    return secret


def of_session(tx: Tx, fleet: str, secret: str) -> Token | None:
    found = _LIVE.join(sessions, sessions.c.token_id == tokens.c.id).where(
        tokens.c.fleet == fleet, sessions.c.digest == _digest(secret), sessions.c.expires_at > Clock()
    )
    row = tx.run(found).first()
    return Token(*row) if row else None


def close_session(tx: Tx, secret: str) -> None:
    tx.run(delete(sessions).where(sessions.c.digest == _digest(secret)))


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()
