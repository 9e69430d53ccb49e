import math

import pytest

from stanchion.serve.scheduling import LengthPredictor, Scheduler


@pytest.fixture
def predictor():
    predictor = LengthPredictor(None)
    for length in [10] * 5 + [50] * 3 + [400] * 2:
        predictor.learn(None, length)
    return predictor


def index_of(scheduler, name):
    return math.expm1(scheduler.rank(name)[0])


def test_the_index_is_refreshed_at_bucket_boundaries_only(predictor):
    scheduler = Scheduler(predictor, refresh_tokens=10)
    scheduler.add("a", 100, arrival=0)
    for generated, index in [(9, 2100), (10, 26_000 / 3), (50, 113_750), (500, 175_000)]:
        scheduler.advance("a", generated)
        assert index_of(scheduler, "a") == pytest.approx(index)


def test_a_limit_clips_the_lengths(predictor):
    scheduler = Scheduler(predictor)
    scheduler.add("a", 100, max_tokens=4, arrival=0)
    assert index_of(scheduler, "a") == pytest.approx(408)


def test_with_no_history_short_prompts_go_first_and_ties_go_by_arrival():
    scheduler = Scheduler(guard_seconds=math.inf)
    for name, tokens, arrival in [("long", 900, 0), ("late", 5, 2), (7, 5, 1), (None, 5, 1)]:
        scheduler.add(name, tokens, arrival=arrival)
    assert scheduler.order() == [7, None, "late", "long"]


def test_waiting_makes_up_for_size_and_only_a_clear_lead_preempts(predictor):
    scheduler = Scheduler(predictor)
    for name, tokens, arrival in [
        ("big", 1000, 0),
        ("half", 500, 0),
        ("tiny", 1, 0),
        ("late", 1, 90),
    ]:
        scheduler.add(name, tokens, arrival=arrival)
    assert scheduler.order() == ["tiny", "half", "big", "late"]
    assert sorted(["late", "big", "half", "tiny"], key=scheduler.priority) == scheduler.order()
    assert scheduler.should_preempt("tiny", "big")
    assert not scheduler.should_preempt("half", "big")


@pytest.mark.parametrize(("seconds", "first"), [(0.1, "big"), (100, "tiny")])
def test_the_guard_follows_the_service_times(predictor, seconds, first):
    scheduler = Scheduler(predictor)
    scheduler.add("done", 1, arrival=0)
    scheduler.finish("done", 10, seconds=seconds)
    scheduler.add("big", 1000, arrival=0)
    scheduler.add("tiny", 1, arrival=5)
    assert scheduler.order()[0] == first


def test_a_priority_fits_in_32_bits():
    scheduler = Scheduler()
    scheduler.add("a", 2**31 - 1, arrival=1e15)
    assert scheduler.priority("a") == 2**31 - 1


def test_it_learns_from_finished_requests_alone():
    scheduler = Scheduler()
    for name in "abc":
        scheduler.add(name, 5, prompt="hello")
        scheduler.advance(name, 300)
    scheduler.cancel("a")
    scheduler.finish("b", 321)
    assert (scheduler.order(), scheduler.predictor.predict().tolist()) == (["c"], [321])
    with pytest.raises(ValueError, match="that of an open request, got 'b'"):
        scheduler.finish("b", 1)
    with pytest.raises(ValueError, match="must be new"):
        scheduler.add("c", 1)
