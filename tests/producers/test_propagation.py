import contextvars
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.turns import USER, call, one, where
from toolfleet_contracts.messages import Submit
from toolfleet_producers import SentryPropagator
from toolfleet_producers.propagation import collect_trace

FIRST, SECOND = "a" * 32, "b" * 32


def giving(headers):
    return SimpleNamespace(headers=lambda: headers)


async def test_a_client_asks_its_propagators_in_the_context_of_each_caller(deploy):
    current = contextvars.ContextVar("trace_id")
    own = SimpleNamespace(headers=lambda: {"trace_id": current.get()})
    fleet = deploy("tests.apps.counter:fleet")
    fleet.worker()
    client = fleet.client(trace_propagators=[SentryPropagator(), own])
    current.set(FIRST)
    assert one(client, call("read", name="blocking")).trace_id == FIRST
    current.set(SECOND)
    assert (await client.aio.run([call("read", name="awaited")], **where())).results[0].trace_id == SECOND


def test_headers_are_merged_and_the_first_to_give_a_name_wins():
    first = giving({"trace_id": FIRST, "baggage": "a=1"})
    second = giving({"trace_id": SECOND, "baggage": "b=2", "traceparent": "00-b"})
    assert collect_trace([first, second]) == {"trace_id": FIRST, "baggage": "a=1", "traceparent": "00-b"}


@pytest.mark.parametrize("propagators", [[], [giving({})], [giving({"trace_id": "not hex"})]])
def test_a_turn_without_a_trace_gets_an_id_of_its_own(propagators):
    one_id, another = (collect_trace(propagators)["trace_id"] for _ in range(2))
    assert re.fullmatch("[0-9a-f]{32}", one_id)
    assert one_id != another


def test_a_propagator_that_raises_is_logged_without_its_message_and_skipped(caplog):
    class Broken:
        def headers(self):
            raise RuntimeError("planted")

    assert collect_trace([Broken(), giving({"trace_id": FIRST})]) == {"trace_id": FIRST}
    assert caplog.messages == ["The trace propagator Broken failed (RuntimeError)"]


@given(st.dictionaries(st.text(), st.text() | st.none()))
def test_whatever_a_propagator_gives_makes_a_valid_request(headers):
    too_much = {"long": "x" * 8193} | {f"h{number}": "value" for number in range(20)}
    trace = collect_trace([giving(headers), giving(too_much)])
    assert Submit(id="r", actor=USER, conversation="c", turn="t", calls=[], trace=trace).trace == trace
