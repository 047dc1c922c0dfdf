"""Which exceptions mean that a service could not be reached, so that a read is worth another try."""

from collections.abc import Sequence

#: HTTP clients' connection errors do not derive from the built-in one, so they are known by name.
_NAMES = frozenset(
    {
        "ConnectionError", "TimeoutError", "gaierror", "TransportError", "ClientConnectionError",
        "APIConnectionError", "Timeout", "URLError",
    }
)  # fmt: skip


def is_connection_error(error: BaseException, ancestors: Sequence[str]) -> bool:
    """`ancestors` names the exception's classes, which for an isolated tool are those in its own process."""
    return any(ancestor.rpartition(".")[2] in _NAMES for ancestor in ancestors)
