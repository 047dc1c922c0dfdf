"""Carrying the application's current Celery app to the threads that run its code.

Creating a Celery app makes it current on that thread only. On any other, a `shared_task` would go to an
unconfigured app, and so to a broker on localhost.
"""

import sys
from typing import Any


def current_app() -> Any:
    """Return this thread's Celery app, or None. Unlike `celery.current_app`, this never creates a default app."""
    state = sys.modules.get("celery._state")
    return getattr(getattr(state, "_tls", None), "current_app", None)


def make_current(app: Any) -> None:
    if app is not None:
        app.set_current()
