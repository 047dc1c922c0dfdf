"""The unit in which a worker bounds its transactions and the requests that it has in flight."""

_BYTES_PER_CALL = 8192


def weight(calls: int, size: int) -> int:
    """Returns the cost of handling `calls` calls with `size` bytes of payload, counted in small calls."""
    return calls + size // _BYTES_PER_CALL


def size_of_weight(total: int, calls: int) -> int:
    """Returns about how many bytes of payload `calls` calls of this total weight have."""
    return (total - calls) * _BYTES_PER_CALL
