"""The trace that a turn belongs to."""

import secrets


def current_trace() -> dict[str, str]:
    """`trace_id`, and the headers with which a worker continues the trace."""
    return {"trace_id": secrets.token_hex(16)}
