"""The identifiers of turns and calls. A provider's call id is only echoed back, and is never part of them."""

import re

from toolfleet_contracts.errors import NotFound
from toolfleet_contracts.text import digest

_REF = re.compile(r"([0-9a-f]{32})-([0-9]{1,9})")


def turn_identity(fleet: str, tenant: str, conversation: str, turn: str, dry_run: bool = False) -> str:
    """A turn's key in the ledger. A dry run has its own, so that the same turn can be sent for real afterwards."""
    return digest(fleet, tenant, conversation, turn, "dry" if dry_run else "")


def make_ref(identity: str, position: int) -> str:
    return f"{identity}-{position}"


def split_ref(ref: str) -> tuple[str, int]:
    """The turn's identity and the call's position."""
    match = _REF.fullmatch(ref)
    if not match:
        raise NotFound(f"{ref[:80]!r} is not a ref. A ref is 32 hex digits, '-' and a number.")
    return match[1], int(match[2])


def made_call_id(conversation: str, turn: str, position: int) -> str:
    """An id for a call that came without one. Nine alphanumerics suit every provider."""
    return digest(conversation, turn, str(position))[:9]
