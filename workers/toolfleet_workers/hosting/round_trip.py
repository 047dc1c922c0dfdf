"""Using the broker as a worker and a client do, to find out whether they could. No queue's messages are taken."""

import contextlib
import secrets
import time
from collections.abc import Sequence
from typing import Any

import orjson
from celery import Celery
from celery.events import get_exchange
from kombu import Connection, Consumer, Producer, Queue

from toolfleet_contracts.messages import REPLIES_TASK, Header
from toolfleet_producers.broker import Broker, envelope
from toolfleet_producers.broker.redis_clients import redis_client
from toolfleet_producers.broker.redis_urls import RedisUrl
from toolfleet_producers.broker.topology import SOCKET_TIMEOUT
from toolfleet_producers.broker.transports import RedisChannel, abandon, open_channel
from toolfleet_workers.hosting.celery_internals import celery_app

_JSON = {"content_type": "application/json", "content_encoding": "utf-8"}


def round_trip(broker: Broker, queues: Sequence[str]) -> None:
    """Raises the driver's own error if a worker that serves `queues`, or a client, would meet one."""
    name = f"doctor-{secrets.token_hex(8)}"
    connection = broker.connect()
    try:
        with celery_app(broker, queues) as app:
            channel = open_channel(connection)
            _reply_to_a_client(connection, channel, broker.replies(name), name)
            for queue in app.amqp.queues.values():
                queue(channel).declare()
            _remote_control(connection, channel, app, name)
            events = get_exchange(connection, app.conf.event_exchange)
            Producer(channel, events).publish(b"[]", routing_key="task.multi", **_JSON)
            if broker.redis:
                keys = [queue.name for queue in app.amqp.queues.values()]
                _use_keys(broker.redis, channel, broker.replies(name).name, keys)
        connection.release()
    finally:
        abandon(connection)


def _reply_to_a_client(connection: Connection, channel: Any, queue: Queue, name: str) -> None:
    message = envelope.wrap(REPLIES_TASK, Header(), [name])
    if isinstance(channel, RedisChannel):
        channel.push(queue.name, message)
        channel.pop(queue.name, lambda: True, SOCKET_TIMEOUT)
    else:
        _send_and_receive(connection, channel, queue, name, routing_key=queue.name, **message)


def _remote_control(connection: Connection, channel: Any, app: Celery, name: str) -> None:
    """Sends a command and its reply on the fleet's own channels. Workers ignore it, since it names none of them."""
    mailbox = app.control.mailbox
    message = {"body": orjson.dumps({"method": "ping", "destination": [name]}), **_JSON}
    _send_and_receive(connection, channel, mailbox.get_queue(name), name, exchange=mailbox.exchange, **message)
    replies = mailbox.get_reply_queue()
    _send_and_receive(
        connection, channel, replies, name, exchange=replies.exchange, routing_key=replies.routing_key, **message
    )


def _send_and_receive(connection: Connection, channel: Any, queue: Queue, marker: str, **message: Any) -> None:
    bodies: list[object] = []
    consumer = Consumer(channel, [queue], no_ack=True, on_message=lambda received: bodies.append(received.body))
    consumer.consume()
    if isinstance(channel, RedisChannel):
        channel.maybe_refresh_binding_expiry()  # Kombu does this as it reads, and only logs its errors
    deadline = time.monotonic() + SOCKET_TIMEOUT
    # A broadcast is lost if it is sent before the subscription has begun, so it is repeated.
    while marker not in str(bodies):
        if time.monotonic() > deadline:
            raise TimeoutError
        Producer(channel).publish(timeout=SOCKET_TIMEOUT, confirm_timeout=SOCKET_TIMEOUT, **message)
        with contextlib.suppress(TimeoutError):
            connection.drain_events(timeout=0.05)
    consumer.cancel()
    queue(channel).delete()


def _use_keys(url: RedisUrl, channel: RedisChannel, own: str, queues: list[str]) -> None:
    """Runs the commands that the round trips do not reach, on the keys that workers run them on."""
    with redis_client(url, SOCKET_TIMEOUT) as client:
        client.script_load("return 1")  # Kombu needs to only when Redis has lost its scripts
        client.zadd(channel.keyprefix_binding_deadlines, {own: 0})  # so that the sweep has something to clear
        channel.sweep_bindings()
        client.lpush(own, "")
        try:
            client.brpop([own, *queues], 1)  # it takes from the first list that has anything
        finally:
            client.delete(own)
