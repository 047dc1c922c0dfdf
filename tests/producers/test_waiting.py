"""When a client asks again, on a clock that the test moves."""

from concurrent.futures import Future
from dataclasses import replace

from toolfleet_contracts.messages import Reply
from toolfleet_producers.waiting import POLLS, PROBES, Pending, Waiting

START = 1000.0


def asked(count, finished_by_a_reply=True):
    waiting = Waiting(patience=30)
    for number in range(count):
        at = START + number / 1e6
        pending = Pending(str(number), "", lambda _: finished_by_a_reply, Future(), at, at + 1, 1, answered=False)
        waiting.by_id[pending.id] = pending
    return waiting


def review(waiting, seconds):
    again, hopeless = waiting.review(START + seconds)
    for pending in again:
        waiting.back_off(pending, START + seconds)
    return [int(pending.id) for pending in again], [int(pending.id) for pending in hopeless]


def hear(waiting, numbers, seconds):
    return [waiting.hear(Reply(id=str(number)), START + seconds) for number in numbers]


def test_a_long_queue_that_moves_is_neither_sent_again_nor_given_up_though_answers_are_a_little_out_of_order():
    waiting = asked(2000)
    for step in range(200):
        hear(waiting, range(10 * step + 5, 10 * step + 10), step / 2)
        assert review(waiting, step / 2 + 0.1) == ([], [])
        assert all(hear(waiting, range(10 * step, 10 * step + 5), step / 2 + 0.2))
    assert not waiting.by_id


def test_a_silence_is_tested_with_a_few_and_an_answer_to_one_brings_back_all_that_were_lost():
    waiting = asked(1000)
    probes, _ = review(waiting, 1.5)
    assert probes == list(range(1000 - PROBES, 1000))
    hear(waiting, probes, 1.55)
    assert review(waiting, 1.6) == ([], [])
    assert review(waiting, 2.7) == (list(range(1000 - PROBES)), [])


def test_a_slow_turn_is_not_given_up_while_its_second_asking_waits_in_a_queue_that_moves():
    waiting = asked(100)
    for number in range(1, 100):
        hear(waiting, [number], number)
        assert review(waiting, number + 0.1)[1] == []
    assert review(waiting, 130) == ([], [0])


def test_a_request_that_workers_pass_over_is_given_up_though_others_are_answered():
    waiting, given_up = asked(1), {}
    for second in range(1, 60):
        waiting.by_id[str(second)] = replace(asked(1).by_id["0"], id=str(second), asked_at=START + second)
        hear(waiting, [second], second)
        given_up |= dict.fromkeys(review(waiting, second + 0.1)[1], second)
    assert given_up.keys() == {0}
    assert 30 < given_up[0] < 45


def test_all_are_given_up_when_nobody_answers():
    assert review(asked(1000), 31) == ([], list(range(1000)))


def test_accepted_turns_are_asked_after_in_rotation_at_a_bounded_rate_and_never_given_up():
    waiting = asked(10 * POLLS, finished_by_a_reply=False)
    hear(waiting, range(10 * POLLS), 0.1)
    reviews = [review(waiting, 100 + step / 2) for step in range(10)]
    assert {(len(again), len(hopeless)) for again, hopeless in reviews} == {(POLLS, 0)}
    assert sorted(number for again, _ in reviews for number in again) == list(range(10 * POLLS))


def test_a_request_that_nobody_awaits_any_more_is_forgotten():
    waiting = asked(1)
    waiting.by_id["0"].future.cancel()
    assert (review(waiting, 2), waiting.by_id) == (([], []), {})
