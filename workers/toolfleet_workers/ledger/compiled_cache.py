"""Compiled statements, shared by all the ledger's engines in a process.

SQLAlchemy keeps them for each engine. An application's tests open a ledger for each test, and would spend longer
compiling the same statements again than running them.
"""

from typing import Any

from sqlalchemy.util import LRUCache


class _ByKindOfServer(LRUCache[Any, Any]):
    """SQLAlchemy's key starts with the engine's own dialect object. This uses its class and the server's version."""

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(_shared(key), default)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(_shared(key), value)


def _shared(key: tuple[Any, ...]) -> tuple[Any, ...]:
    return type(key[0]), key[0].server_version_info, key[1:]


#: For the execution option `compiled_cache`. The engines that use it must have the same JSON serializers.
COMPILED_CACHE = _ByKindOfServer(1000)
