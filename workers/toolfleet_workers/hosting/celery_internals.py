"""The fleet's own Celery app, kept apart from any Celery app of the application in the same process.

Celery shares much between apps: CELERY_* variables, signals, shared tasks and Kombu's connection pools.
This app uses none of them.
"""

from functools import cached_property
from typing import Any

from celery import Celery
from celery.app.amqp import AMQP
from celery.loaders.base import BaseLoader
from kombu.pools import ProducerPool

from toolfleet_contracts import ConfigurationError
from toolfleet_producers.broker import Broker

_POOL_SIZE = 10


def celery_app(broker: Broker) -> Celery:
    """The fleet as Celery and Flower see it. Its control and event channels are its own."""
    try:
        broker.connect()  # it only parses the URL
    except (ValueError, TypeError):
        raise ConfigurationError("TOOLFLEET_BROKER_URL is not a valid URL. Percent-encode its password.") from None
    app = _App(broker.prefix, loader=_Loader, amqp=_Amqp, set_as_current=False, fixups=[])
    app.fleet_broker = broker
    app.conf.update(
        broker_url=broker.location,  # Flower shows the configuration, so it gets no credentials
        broker_transport_options=broker.transport_options,
        broker_use_ssl=broker.tls,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        broker_heartbeat=10,
        accept_content=["json"],
        task_queues=[broker.intake()],
        task_default_queue=broker.intake().name,
        task_create_missing_queues=False,
        task_ignore_result=True,
        control_exchange=broker.prefix,
        event_exchange=f"{broker.prefix}.events",
        event_queue_prefix=f"{broker.prefix}.events",
        worker_enable_prefetch_count_reduction=False,
        worker_cancel_long_running_tasks_on_connection_loss=True,  # there are none; it silences a warning
    )
    return app


class _Loader(BaseLoader):  # type: ignore[misc]
    def read_configuration(self, env: str = "") -> dict[str, Any]:
        """Celery's own would import CELERY_CONFIG_MODULE."""
        return {}

    def import_default_modules(self) -> list[Any]:
        """Celery's own would send `import_modules` to the application's receivers."""
        return []


class _Amqp(AMQP):  # type: ignore[misc]
    @cached_property
    def producer_pool(self) -> Any:
        return ProducerPool(self.app.pool, limit=_POOL_SIZE)


class _App(Celery):  # type: ignore[misc]
    fleet_broker: Broker
    backend_cls = "disabled"  # this beats CELERY_RESULT_BACKEND

    @cached_property
    def pool(self) -> Any:
        """Celery's own would resize every pool in the process."""
        return self.connection_for_write().Pool(limit=_POOL_SIZE)

    def close(self) -> None:
        self.pool.force_close_all()
        super().close()

    def finalize(self, auto: bool = False) -> None:
        """Celery's own would register a copy of each of the application's tasks here."""

    def _connection(self, url: Any, *args: Any, **options: Any) -> Any:
        """`url` is ignored, since CELERY_BROKER_URL and its like may have set it."""
        connection = super()._connection(self.fleet_broker.url, *args, **options)
        connection.transport_cls = self.fleet_broker.transport
        return connection
