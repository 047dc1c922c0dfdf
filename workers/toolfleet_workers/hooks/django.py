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

    if not apps.loading:  # `loading` turns true when set-up starts, and stays true
        django.setup()


def in_use() -> bool:
    return "django.db" in sys.modules


def close_connections() -> None:
    """Close this thread's database connections and caches.

    CONN_MAX_AGE is ignored, because a worker has more threads than a database has connections. This never raises,
    because the outcome of the code that used the connections is already decided.
    """
    if not in_use():
        return
    with contextlib.suppress(Exception):  # such as settings that were never configured
        connections = sys.modules["django.db"].connections
        for connection in connections.all(initialized_only=True):
            with contextlib.suppress(Exception):
                connection.close()
            if connection.in_atomic_block:  # Django refuses to reconnect inside an unfinished atomic block
                del connections[connection.alias]
    close_caches()


def close_caches() -> None:
    """Close Django's cache connections, which it keeps for each context rather than for each thread."""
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
