"""The secrets that end deferred calls. A token is a call's ref and a MAC of it, so nothing is stored for each call."""

import hmac
import re

from toolfleet_contracts import NotFound
from toolfleet_workers.tools.masking import MASK


def without_token(text: str, ref: str) -> str:
    """Masks the token of the call `ref`, for those who may see the call and not end it."""
    return re.sub(f"(?<={ref}-)[0-9a-f]{{32}}", MASK, text) if ref in text else text


class CompletionTokens:
    """key: a secret that the ledger keeps."""

    def __init__(self, fleet: str, key: str) -> None:
        self._key = f"{key}:{fleet}".encode()

    def of(self, ref: str) -> str:
        return f"{ref}-{self.secret_part(ref)}"

    def secret_part(self, ref: str) -> str:
        return hmac.digest(self._key, ref.encode(errors="replace"), "sha256")[:16].hex()

    def receipt_of(self, ref: str) -> str:
        """Names a call's receipt. Another ledger, such as the next test's, may give the same ref to another call."""
        return f"{ref}/{self.secret_part('receipts')[:12]}"

    def ref_of(self, token: str) -> str:
        """Returns the ref of the call that the token was made for. Raises `NotFound` if it was made for none."""
        ref = token.rpartition("-")[0]
        if not hmac.compare_digest(token.encode(errors="replace"), self.of(ref).encode(errors="replace")):
            raise NotFound("No call of this fleet has this completion token.")
        return ref
