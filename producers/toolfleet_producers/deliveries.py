"""Reading a durable reply queue, where workers deliver each result as its call settles."""

import asyncio
import threading

from toolfleet_contracts.messages import Delivery
from toolfleet_producers.broker import Broker, Listener, envelope, sealing

_MAX_BUFFERED = 1000


class DeliveryReader:
    """Passes deliveries from a listener's thread to the running event loop. The thread pauses if the loop lags."""

    def __init__(self, broker: Broker, reply_queue: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._buffer: asyncio.Queue[Delivery] = asyncio.Queue()
        self._free_slots = threading.Semaphore(_MAX_BUFFERED)
        self._closed = threading.Event()
        self._keyring, self._queue = broker.keyring, broker.results(reply_queue)
        self._listener = Listener(broker, self._queue, self._receive)

    async def get(self) -> Delivery:
        delivery = await self._buffer.get()
        self._free_slots.release()
        return delivery

    def close(self) -> None:
        self._closed.set()
        self._listener.close()

    def _receive(self, body: bytes | str) -> None:
        for payload in envelope.unwrap(sealing.unseal(self._keyring, self._queue.name, body))[1]:
            delivery = Delivery.model_validate_json(payload)
            while not self._free_slots.acquire(timeout=0.1):
                if self._closed.is_set():
                    return
            self._loop.call_soon_threadsafe(self._buffer.put_nowait, delivery)
