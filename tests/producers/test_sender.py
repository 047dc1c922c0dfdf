import contextlib
import queue
import threading

from kombu import Consumer, Exchange, Queue

from tests.conftest import running
from tests.support.servers import Redis, free_port
from toolfleet_contracts.messages import REQUESTS_TASK
from toolfleet_producers.broker import Broker, Listener, Publisher, Sender, envelope

RAW = {"content_type": "application/data", "content_encoding": "binary"}


@contextlib.contextmanager
def listening(broker, to):
    """Gives a queue of the bodies that arrive."""
    bodies, ready = queue.Queue(), threading.Event()
    with contextlib.closing(Listener(broker, to, bodies.put, ready.set)):
        assert ready.wait(60)
        yield bodies


def test_it_declares_a_queue_and_publishes_to_it(fleet, broker_url):
    broker = Broker(fleet.name, broker_url)
    intake = broker.intake()
    with contextlib.closing(Sender(broker)) as sender:
        assert sender.publish(b"first", routing_key=intake.name, declare=[intake], **RAW)
    with listening(broker, intake) as bodies:
        assert bodies.get(timeout=60) == b"first"


def test_it_declares_an_exchange_and_publishes_to_it(fleet, broker_url):
    broker, exchange = Broker(fleet.name, broker_url), Exchange(f"{fleet.name}.events", "topic")
    options = {"exchange": exchange, "declare": [exchange], "routing_key": "worker.online", **RAW}
    with contextlib.closing(Sender(broker)) as sender:
        assert sender.publish(b"before anyone listens", **options)
        bodies, monitor = [], Queue(f"{fleet.name}.monitor", exchange, "worker.online")
        with broker.connect() as connection, Consumer(connection, [monitor], on_message=bodies.append, no_ack=True):
            assert sender.publish(b"heard", **options)
            connection.drain_events(timeout=60)
        assert [message.body for message in bodies] == [b"heard"]


def test_it_reports_a_broker_that_is_away_and_recovers_when_it_is_back():
    with running(Redis()) as server, contextlib.closing(Sender(Broker("shop", server.url))) as sender:

        def publish():
            return sender.publish(b"body", routing_key="q", **RAW), sender.trouble

        assert publish() == (True, None)
        server.restart()
        assert publish() == (True, None)
        server.stop()
        assert publish() == (False, "ConnectionError")
        server.start()
        assert publish() == (True, None)


def test_it_does_not_raise_if_it_has_never_connected():
    with contextlib.closing(Sender(Broker("shop", f"amqp://127.0.0.1:{free_port()}//"))) as sender:
        assert (sender.publish(b"body", **RAW), sender.trouble) == (False, "ConnectionRefusedError")


def test_a_publisher_outlives_a_payload_that_it_cannot_encode_and_publishes_the_rest_before_it_closes():
    broker = Broker.private("shop")
    with listening(broker, broker.intake()) as bodies:
        with contextlib.closing(Publisher(broker)) as publisher:
            publisher.send(broker.calls("other"), REQUESTS_TASK, ["\ud800"])
            publisher.send(broker.intake(), REQUESTS_TASK, ["a", "b"])
        assert envelope.unwrap(bodies.get(timeout=60))[1] == ["a", "b"]
