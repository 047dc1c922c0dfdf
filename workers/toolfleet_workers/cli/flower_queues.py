"""Flower's pages of queue lengths, on Redis. Flower's own client knows neither Sentinel's URLs nor their options."""

import asyncio
import re
from collections.abc import Iterable
from typing import Any

from flower.api.tasks import GetQueueLengths
from flower.views.broker import BrokerView

from toolfleet_producers.broker.redis_clients import redis_client
from toolfleet_producers.broker.redis_urls import RedisUrl


class _RedisQueues:
    def __init__(self, url: RedisUrl) -> None:
        self._redis = redis_client(url, patience=2)

    async def queues(self, names: Iterable[str]) -> list[dict[str, Any]]:
        return await asyncio.to_thread(lambda: [{"name": name, "messages": self._redis.llen(name)} for name in names])


def queue_pages(url: RedisUrl, url_prefix: str | None) -> list[tuple[str, type]]:
    """Returns handlers to put before Flower's own."""
    queues = _RedisQueues(url)
    root = re.escape(f"/{url_prefix.strip('/')}") if url_prefix else ""
    return [
        (root + path, type(page.__name__, (page,), {"get_broker": lambda _: queues}))
        for path, page in (("/broker", BrokerView), ("/api/queues/length", GetQueueLengths))
    ]
