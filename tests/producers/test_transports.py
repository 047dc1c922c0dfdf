"""The private parts of Kombu that broker/transports.py relies on. A new Kombu that lacks one fails here, by name."""

import contextlib
import inspect
import queue
import tempfile
import time

import pytest
from kombu import Connection, Consumer, Producer
from kombu.transport import memory, pyamqp, redis

from tests.conftest import running
from tests.support.servers import Redis
from toolfleet_contracts.messages import REQUESTS_TASK, Header
from toolfleet_producers.broker import Broker, Listener, Publisher, envelope, listener, transports
from toolfleet_producers.broker.transports import open_channel


@pytest.mark.parametrize(
    ("owner", "method", "arguments", "keywords"),
    [
        (Connection, "collect", [], ["socket_timeout"]),
        (Connection, "_ensure_connection", [], ["max_retries", "reraise_as_library_errors"]),
        (pyamqp.Channel, "message_to_python", ["raw_message"], []),
        (redis.Channel, "_put_fanout", ["exchange", "message", "routing_key"], []),
        (redis.Channel, "_get_pool", [], ["asynchronous"]),
        (redis.Channel, "_disconnect_pools", [], []),
        (redis.Channel, "_on_connection_disconnect", ["connection"], []),
        (redis.Channel, "_queue_bind", ["exchange", "routing_key", "pattern", "queue"], []),
        (redis.Channel, "maybe_refresh_binding_expiry", [], []),
        (redis.Channel, "_restore", ["message"], []),
        (redis.Channel, "_size", ["queue"], []),
        (redis.Channel, "_has_queue", ["queue"], []),
        (redis.Channel, "_brpop_read", [], []),
        (redis.Channel, "_receive_one", ["client"], []),
        (redis.Transport, "_deliver", ["message", "queue"], []),
        (memory.Channel, "_get", ["queue"], ["timeout"]),
        (memory.Channel, "_queue_for", ["queue"], []),
    ],
)
def test_a_method_that_we_call_or_override_still_takes_our_arguments(owner, method, arguments, keywords):
    signature = inspect.signature(getattr(owner, method))
    assert signature.bind("self", *arguments, **dict.fromkeys(keywords))


@pytest.mark.parametrize(
    ("owner", "attribute"),
    [
        (redis.Channel, "pool"),
        (redis.Channel, "_closing"),
        (redis.Channel, "active_queues"),
        (redis.Channel, "keyprefix_fanout"),
        (redis.Channel, "keyprefix_binding_deadlines"),
        (memory.Channel, "queues"),
        (memory.Transport, "polling_interval"),
    ],
)
def test_an_attribute_that_we_read_or_replace_still_exists(owner, attribute):
    assert hasattr(owner, attribute)


def test_a_connection_to_a_server_uses_our_channel(broker_url):
    with Broker("shop", broker_url).connect() as connection:
        assert isinstance(open_channel(connection), transports.RedisChannel | transports.AmqpChannel)


def test_a_connection_in_memory_uses_our_channel():
    with Broker.private("shop").connect() as connection:
        assert isinstance(open_channel(connection), transports.MemoryChannel)


def test_a_message_that_cannot_be_put_back_is_not_written_to_disk(tmp_path, monkeypatch):
    with running(Redis()) as server, Broker("shop", server.url).connect() as connection:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        channel = open_channel(connection)
        Producer(channel).publish(b"arguments", routing_key="q", content_type="application/data")
        assert channel.basic_get("q", no_ack=False).body == b"arguments"
        server.stop()
        channel.close()
    assert not list(tmp_path.iterdir())


def test_closing_a_listener_ends_its_read_of_the_in_memory_broker(monkeypatch):
    monkeypatch.setattr(listener, "_POLL_SECONDS", 3600)
    broker, bodies = Broker.private("shop"), queue.SimpleQueue()
    reader = Listener(broker, broker.intake(), bodies.put)
    with contextlib.closing(Publisher(broker)) as publisher:
        publisher.send(broker.intake(), "task", ["hello"])
    assert b"hello" in bodies.get(timeout=30)
    time.sleep(0.05)  # for the next read to begin
    reader.close()
    assert not reader._thread.is_alive()
    assert broker.intake().name not in transports.MemoryChannel.queues


@pytest.mark.parametrize("is_full", [False, True])
def test_a_consumer_takes_waiting_messages_together_in_order_and_within_its_prefetch(is_full):
    with running(Redis()) as server, (broker := Broker("shop", server.url)).connect() as connection:
        channel, name, got = open_channel(connection), broker.intake().name, []
        for number in range(12):
            channel.push(name, envelope.wrap(REQUESTS_TASK, Header(), [str(number)]))
            if number == 2:
                channel.client.lpush(name, "not a message")
        channel.client.config_set("maxmemory", int(is_full))
        Consumer(channel, [broker.intake()], on_message=got.append, prefetch_count=8, auto_declare=False).consume()
        connection.drain_events(timeout=10)
        assert len(got) == (1 if is_full else 7)
        while len(got) < 12:
            for message in got:
                message.acknowledged or message.ack()
            connection.drain_events(timeout=10)
        assert [envelope.unwrap(message.body)[1] for message in got] == [[str(number)] for number in range(12)]
