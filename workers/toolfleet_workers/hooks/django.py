"""Setting Django up and closing its connections, as Celery does around each task.

Django keeps a connection for each thread, and closes it when a request ends. Without requests it would stay
open for ever, and stay broken once the database had dropped it. Nothing here imports Django unless the
application has, or has set DJANGO_SETTINGS_MODULE.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from concurrent.futures import Executor


def set_up() -> None:
    """Call `django.setup()` if DJANGO_SETTINGS_MODULE is set and the application has not called it."""
    if not os.environ.get("DJANGO_SETTINGS_MODULE") or not importlib.util.find_spec("django"):
        return
    import django
    from django.apps import apps

    if not apps.loading:  # true from the start of a set-up, and ever after
        django.setup()


def in_use() -> bool:
    return "django.db" in sys.modules


def close_connections() -> None:
    """This thread's, whatever CONN_MAX_AGE says: a worker has more threads than a database has connections.

    It never raises, since the code that used them has its own outcome by now.
    """
    if not in_use():
        return
    with contextlib.suppress(Exception):  # such as settings that were never configured
        connections = sys.modules["django.db"].connections
        for connection in connections.all(initialized_only=True):
            with contextlib.suppress(Exception):
                connection.close()
            if connection.in_atomic_block:  # left open, so Django would refuse to connect it again
                del connections[connection.alias]
    close_caches()


def close_caches() -> None:
    """Django keeps these for each context, and not for each thread."""
    if cache := sys.modules.get("django.core.cache"):
        with contextlib.suppress(Exception):
            cache.close_caches()


@contextlib.contextmanager
def sync_to_async_on(executor: Executor) -> Iterator[None]:
    """In this block, `sync_to_async` and the ORM's async methods use `executor`, which has one thread.

    By default they share one thread, and so one connection, with the whole process. `async with
    ThreadSensitiveContext()` would do this too, but on leaving it waits for a query that has outlived its timeout.
    """
    from asgiref.sync import SyncToAsync, ThreadSensitiveContext

    context = ThreadSensitiveContext()
    SyncToAsync.context_to_thread_executor[context] = executor
    token = SyncToAsync.thread_sensitive_context.set(context)
    try:
        yield
    finally:
        SyncToAsync.thread_sensitive_context.reset(token)
        # A task that the block left running gets a new thread from asgiref.
        SyncToAsync.context_to_thread_executor.pop(context, None)
