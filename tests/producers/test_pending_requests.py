"""When a client resends a request, on a clock that the test moves."""

from concurrent.futures import Future
from dataclasses import replace

from toolfleet_contracts.messages import Reply
from toolfleet_producers.pending_requests import MAX_POLLS, MAX_PROBES, PendingRequest, PendingRequests

START = 1000.0


def sent(count, finished_by_a_reply=True):
    requests = PendingRequests(patience=30)
    for number in range(count):
        at = START + number / 1e6
        pending = PendingRequest(
            str(number), "", lambda _: finished_by_a_reply, Future(), at, at + 1, 1, accepted=False
        )
        requests.by_id[pending.id] = pending
    return requests


def review(requests, seconds):
    again, expired = requests.review(START + seconds)
    for pending in again:
        requests.back_off(pending, START + seconds)
    return [int(pending.id) for pending in again], [int(pending.id) for pending in expired]


def reply_to(requests, numbers, seconds):
    return [requests.record_reply(Reply(id=str(number)), START + seconds) for number in numbers]


def test_a_long_queue_that_moves_is_neither_sent_again_nor_given_up_though_answers_are_a_little_out_of_order():
    requests = sent(2000)
    for step in range(200):
        reply_to(requests, range(10 * step + 5, 10 * step + 10), step / 2)
        assert review(requests, step / 2 + 0.1) == ([], [])
        assert all(reply_to(requests, range(10 * step, 10 * step + 5), step / 2 + 0.2))
    assert not requests.by_id


def test_when_nothing_is_answered_a_few_probes_are_resent_and_a_reply_to_one_resends_all_that_were_lost():
    requests = sent(1000)
    probes, _ = review(requests, 1.5)
    assert probes == list(range(1000 - MAX_PROBES, 1000))
    reply_to(requests, probes, 1.55)
    assert review(requests, 1.6) == ([], [])
    assert review(requests, 2.7) == (list(range(1000 - MAX_PROBES)), [])


def test_a_slow_turn_is_not_given_up_while_its_resent_copy_waits_in_a_queue_that_moves():
    requests = sent(100)
    for number in range(1, 100):
        reply_to(requests, [number], number)
        assert review(requests, number + 0.1)[1] == []
    assert review(requests, 130) == ([], [0])


def test_a_request_that_workers_pass_over_is_given_up_though_others_are_answered():
    requests, given_up = sent(1), {}
    for second in range(1, 60):
        requests.by_id[str(second)] = replace(sent(1).by_id["0"], id=str(second), sent_at=START + second)
        reply_to(requests, [second], second)
        given_up |= dict.fromkeys(review(requests, second + 0.1)[1], second)
    assert given_up.keys() == {0}
    assert 30 < given_up[0] < 45


def test_all_are_given_up_when_nobody_answers():
    assert review(sent(1000), 31) == ([], list(range(1000)))


def test_accepted_turns_are_polled_in_rotation_at_a_bounded_rate_and_never_given_up():
    requests = sent(10 * MAX_POLLS, finished_by_a_reply=False)
    reply_to(requests, range(10 * MAX_POLLS), 0.1)
    reviews = [review(requests, 100 + step / 2) for step in range(10)]
    assert {(len(again), len(expired)) for again, expired in reviews} == {(MAX_POLLS, 0)}
    assert sorted(number for again, _ in reviews for number in again) == list(range(10 * MAX_POLLS))


def test_a_request_that_nobody_awaits_any_more_is_forgotten():
    requests = sent(1)
    requests.by_id["0"].future.cancel()
    assert (review(requests, 2), requests.by_id) == (([], []), {})
