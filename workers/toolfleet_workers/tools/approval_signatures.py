"""How a worker knows that an approver's decision comes from `toolfleet serve`, though it arrives over the broker.

The server adds a MAC of the whole request. Its key is in the ledger, which the broker's other users cannot read.
"""

import hmac
import json
import re

from toolfleet_contracts.messages import ByApprover

#: How long a signature holds, so that a copied message is of no use later. It allows for clocks that differ.
VALID_SECONDS = 300

_SIGNATURE = re.compile(r"([0-9]{1,12})\.([0-9a-f]{64})")


class ApprovalSignatures:
    """key: a secret that the ledger keeps."""

    def __init__(self, fleet: str, key: str) -> None:
        self._key = f"{key}:{fleet}".encode()

    def sign(self, request: ByApprover, now: float) -> None:
        request.signature = f"{int(now)}.{self._mac(request, int(now))}"

    def is_signed(self, request: ByApprover, now: float) -> bool:
        if not (parts := _SIGNATURE.fullmatch(request.signature or "")):
            return False
        signed_at = int(parts[1])
        return abs(now - signed_at) <= VALID_SECONDS and hmac.compare_digest(parts[2], self._mac(request, signed_at))

    def _mac(self, request: ByApprover, signed_at: int) -> str:
        # Defaults are left out, so that a worker of a later version, with more fields, computes the same.
        fields = request.model_dump(mode="json", exclude={"signature"}, exclude_defaults=True)
        fields["actor"]["roles"] = sorted(request.actor.roles)
        signed = json.dumps([type(request).__name__, signed_at, fields], sort_keys=True)
        return hmac.digest(self._key, signed.encode(), "sha256").hex()
