"""Who may open a session of the console."""

from toolfleet_workers.ledger import sessions, tokens
from toolfleet_workers.ledger.database import Database
from toolfleet_workers.ledger.sessions import Person
from toolfleet_workers.ledger.tokens import Purpose, Token
from toolfleet_workers.lifecycle.approval import Forbidden

CONSOLE_PURPOSES = frozenset(purpose.value for purpose in (Purpose.VIEW, Purpose.APPROVE, Purpose.OPERATE))


def token_for_console(database: Database, fleet: str, secret: str) -> Token:
    if not (token := database.query(tokens.find, fleet, secret)):
        raise Forbidden("That token is unknown, has expired or was revoked.")
    if token.purpose not in CONSOLE_PURPOSES:
        raise Forbidden("That token is for a program. The console takes one to approve, to view or to operate.")
    return token


def sign_in(database: Database, fleet: str, owner: Token | Person, seconds: float, current: str) -> str:
    """Returns the secret of a session for `owner`. `current` is that of the browser's session so far, if any.

    That session goes on if it is the same owner's, so that the forms in the browser's other tabs stay valid.
    """
    with database.transaction() as tx:
        if isinstance(owner, Person) and Purpose.APPROVE in owner.purposes:
            for token in tokens.held_by(tx, fleet, owner.id, Purpose.SUBMIT):
                if owner.tenants is None or any(map(token.covers, owner.tenants)):
                    raise Forbidden(
                        f"You hold the token {token.id}, which submits calls for the same tenant. "
                        "With both you could approve your own calls."
                    )
        if current and sessions.owner_of(tx, fleet, current) == owner:
            sessions.extend(tx, current, seconds)
            return current
        sessions.end(tx, current)
        return sessions.begin(tx, fleet, owner, seconds)
