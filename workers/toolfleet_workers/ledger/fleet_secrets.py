"""The random keys that a ledger is given when it is made."""

from sqlalchemy import select

from toolfleet_workers.ledger.schema import secrets
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.tools.completion_tokens import CompletionTokens


def completion_tokens(tx: Tx, fleet: str) -> CompletionTokens:
    return CompletionTokens(fleet, tx.run(select(secrets.c.value).where(secrets.c.name == "completion")).scalar_one())
