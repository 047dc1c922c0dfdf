"""A queue that nobody reads holds one copy of each message, and what is lost from it is sent again."""

import asyncio
import contextlib
import queue

import pytest
from sqlalchemy import text

from tests.support.servers import wait_until
from tests.support.turns import USER, call, run
from toolfleet_contracts.messages import RESULTS_TASK
from toolfleet_producers import AsyncClient, pending_requests, rpc_channel
from toolfleet_producers.broker import Broker, Listener, Publisher, envelope
from toolfleet_producers.broker.unread import UnreadQueues
from toolfleet_workers.maintenance import outbox


@contextlib.contextmanager
def declared(broker, name):
    with broker.connect() as connection:
        bound = name(connection.channel())
        bound.declare()
        yield bound


def depth(bound):
    return bound.queue_declare().message_count


@pytest.fixture
def looks(monkeypatch):
    """The answers to each time that the broker was asked whether a queue is unread."""
    answers, ask = [], UnreadQueues.is_unread
    monkeypatch.setattr(UnreadQueues, "is_unread", lambda *args: answers.append(ask(*args)) or answers[-1])
    return answers


async def test_intake_holds_one_copy_while_no_worker_runs(fleet, broker_url, looks, monkeypatch):
    monkeypatch.setattr(rpc_channel, "FIRST_PAUSE", 0.3)
    monkeypatch.setattr(pending_requests, "LONGEST_PAUSE", 0.2)
    broker = Broker(fleet.name, broker_url)
    with declared(broker, broker.intake()) as intake:
        async with AsyncClient(fleet.name, broker_url=broker_url) as client:
            asking = asyncio.create_task(client.specs(USER))
            await asyncio.to_thread(wait_until, lambda: depth(intake))
            client._channel()._listener.reconnect()
            await asyncio.to_thread(wait_until, lambda: looks.count(True) >= 4)
            assert depth(intake) == 1
            intake.purge()
            await asyncio.to_thread(wait_until, lambda: False in looks and depth(intake))
            asking.cancel()


def test_a_queue_that_is_being_read_is_not_unread_however_long_it_is(fleet, broker_url):
    broker, bodies = Broker(fleet.name, broker_url), queue.Queue(1)
    results, queues = broker.results("agents"), UnreadQueues(broker)
    with contextlib.closing(Publisher(broker)) as publisher:
        publisher.send(results, RESULTS_TASK, ["x" * 300_000] * 5)
    assert wait_until(lambda: queues.is_unread(results)) and queues.is_unread(results)
    with contextlib.closing(Listener(broker, results, bodies.put)):
        assert envelope.unwrap(bodies.get(timeout=60))
        assert not queues.is_unread(results)
        for _ in range(4):
            bodies.get(timeout=60)


def test_an_unread_reply_queue_holds_one_copy_of_each_result(fleet, monkeypatch):
    fleet.add_tool(name="act", description="Act.", schema={}, handler=lambda ctx, args: None, effect="read")
    monkeypatch.setattr(outbox, "_KEEP_ANSWER", 60)
    embedded, sent = fleet.testing(), []
    with embedded as client, declared(embedded.worker.broker, embedded.worker.broker.results("agents")) as results:
        worker, deliver = embedded.worker, embedded.worker.replies.deliver
        worker.replies.deliver = lambda name, deliveries: (deliver(name, deliveries), sent.extend(deliveries))

        def make_all_due():
            with worker.database.transaction() as tx:
                tx.run(text("UPDATE toolfleet_notices SET due_at = 0"))
            worker.worker_loop.call_soon(worker.outbox.wake)
            left = text("SELECT 1 FROM toolfleet_notices WHERE due_at = 0")
            wait_until(lambda: not worker.database.query(lambda tx: tx.run(left).all()) and worker.outbox.idle)

        run(client, *(call("act", n=n) for n in range(70)), reply_queue="agents")
        wait_until(lambda: len(sent) == 70 and depth(results))
        for _ in range(3):
            make_all_due()
        assert len(sent) == 70
        results.purge()
        worker.outbox._unread.clear()  # as the passing of time does
        make_all_due()
        assert sorted(delivery.id for delivery in sent[70:]) == sorted(delivery.id for delivery in sent[:70])
