"""The digests that are made from a call's arguments. An encrypted ledger has them keyed."""

from collections.abc import Callable
from typing import Protocol

from toolfleet_workers.lifecycle.call_fields import Policy

Keyed = Callable[[str], str]


class HasDigests(Protocol):
    digest: str
    key: str | None
    policy: Policy


def key_all(call: HasDigests, keyed: Keyed) -> None:
    """Doing this twice is the same as doing it once."""
    call.digest, policy = keyed(call.digest), call.policy
    if call.key:
        call.key = keyed(call.key)
    if "resource" in policy:
        policy["resource"] = keyed(policy["resource"])
    if "cache_key" in policy:
        policy["cache_key"] = keyed(policy["cache_key"])
    if "scopes" in policy:
        policy["scopes"] = {limit: keyed(scope) for limit, scope in policy["scopes"].items()}
    if "spent" in policy:
        policy["spent"] = {keyed_name(account, keyed): amount for account, amount in policy["spent"].items()}


def keyed_name(name: str, keyed: Keyed) -> str:
    """Keys the digest in the name of a count or of a budget's account. A resource's name is only a digest."""
    head, colon, rest = name.rpartition(":")
    digest, at, window = rest.partition("@")
    return head + colon + keyed(digest) + at + window


def names_of(call: HasDigests) -> set[str]:
    """Returns those of a call's digests that name something which it can wait for or hold."""
    policy = call.policy
    return set(
        filter(None, (call.key, policy.get("resource"), policy.get("cache_key"), *policy.get("scopes", {}).values()))
    )
