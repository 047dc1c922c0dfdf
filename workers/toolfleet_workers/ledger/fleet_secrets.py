"""The random keys that a ledger is given when it is made."""

from sqlalchemy import select

from toolfleet_workers.ledger.schema import secrets
from toolfleet_workers.ledger.tx import Tx
from toolfleet_workers.tools.approval_signatures import ApprovalSignatures
from toolfleet_workers.tools.completion_tokens import CompletionTokens


def completion_tokens(tx: Tx, fleet: str) -> CompletionTokens:
    return CompletionTokens(fleet, _named(tx, "completion"))


def approval_signatures(tx: Tx, fleet: str) -> ApprovalSignatures:
    return ApprovalSignatures(fleet, _named(tx, "approval"))


def _named(tx: Tx, name: str) -> str:
    return str(tx.run(select(secrets.c.value).where(secrets.c.name == name)).scalar_one())
