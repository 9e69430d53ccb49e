import math
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bench.plain_simulator import Server
from stanchion.serve.scheduling import (
    Hardware,
    LengthPredictor,
    Scheduler,
    Trace,
    capacity,
    simulate,
)

POLICIES = ["fcfs", "mlfq", "sjf", "trail", "sagesched", "oracle"]
GPU = Hardware.load("rtx4090-llama3.1-8b")
ONE_TOKEN_A_SECOND = Hardware(step=(1, 0, 0, 0, 0, 0, 0), kv_tokens=10**6, slots=1, swap_seconds=0)


def random_case(seed, count=150):
    """An overloaded server in which memory, slots and the step's tokens all bind at times."""
    rng = np.random.default_rng(seed)
    kinds = rng.integers(0, 3, count)
    inputs = rng.integers(1, np.array([10, 40, 200])[kinds])
    outputs = rng.integers(1, np.array([150, 8, 60])[kinds])
    prompts = [["write a story", "say yes or no", "sum this up"][kind] for kind in kinds]
    trace = Trace(rng.exponential(0.1, count).cumsum(), inputs, outputs, prompts=prompts)
    slots, extra = rng.integers([2, 0], [12, 400]).tolist()
    room = int((inputs + outputs).max()) + extra
    return trace, replace(GPU, kv_tokens=room, slots=slots, step_tokens=64, swap_seconds=1e-4)


@pytest.mark.parametrize("eviction", ["swap", "recompute"])
@pytest.mark.parametrize("order", ["arrival", "pooled", "by prompt"])
@pytest.mark.parametrize("seed", range(4))
def test_it_serves_as_a_plain_server_that_asks_the_scheduler(seed, order, eviction):
    trace, hardware = random_case(seed)
    trace = trace if order == "by prompt" else replace(trace, prompts=None)
    options = {"guard_seconds": [5, math.inf, None, None][seed], "refresh_tokens": 16}
    scheduler = None if order == "arrival" else Scheduler(**options)
    plain = Server(hardware, scheduler, swaps=eviction == "swap")
    expected = plain.run(trace)
    policy = "fcfs" if order == "arrival" else "sagesched"
    result = simulate(trace, hardware, policy=policy, eviction=eviction, **options)
    np.testing.assert_allclose(result.ttlt, expected, rtol=1e-9)
    assert result.preemptions == plain.preemptions


def test_one_slot_follows_the_queueing_formulas():
    rng, count, rate = np.random.default_rng(0), 400_000, 0.25
    sizes = rng.choice([1, 11], count, p=[0.9, 0.1])
    trace = Trace(rng.exponential(1 / rate, count).cumsum(), np.ones(count), sizes)
    residual = rate * (0.9 + 0.1 * 11**2) / 2
    pollaczek_khinchine = 2 + residual / (1 - rate * 2)
    assert pollaczek_khinchine == pytest.approx(5.25)
    fcfs = simulate(trace, ONE_TOKEN_A_SECOND, policy="fcfs")
    assert fcfs.mean_ttlt == pytest.approx(pollaczek_khinchine, rel=0.02)
    # Cobham's formula, for two classes with priority and no preemption.
    short = rate * 0.9
    waits = residual / (1 - short) * (0.9 + 0.1 / (1 - rate * 2))
    oracle = simulate(trace, ONE_TOKEN_A_SECOND, policy="oracle", eviction="recompute")
    assert oracle.mean_ttlt == pytest.approx(2 + waits, rel=0.02)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("fcfs", [20, 21.5]),
        ("sjf", [20, 21.5]),
        ("mlfq", [22, 5.5]),  # the first job's quantum of four tokens runs out
        ("oracle", [22, 2.5]),
    ],
)
def test_a_short_job_behind_a_long_one(policy, expected):
    trace = Trace([0, 0.5], [1, 1], [20, 2])
    result = simulate(trace, ONE_TOKEN_A_SECOND, policy=policy, refresh_tokens=4)
    assert result.ttlt.tolist() == expected


@pytest.mark.parametrize(("arrival", "expected"), [(49.5, 2.5), (84.5, 17.5)])
def test_trail_preempts_only_early_in_the_predicted_length(arrival, expected):
    predictor = LengthPredictor()
    for _ in range(10):
        predictor.learn("long", 100)
        predictor.learn("short", 2)
    trace = Trace([0, arrival], [1, 1], [100, 2], prompts=["long", "short"])
    assert (
        simulate(trace, ONE_TOKEN_A_SECOND, policy="trail", predictor=predictor).ttlt[1] == expected
    )


def test_a_prompt_is_read_in_chunks_at_the_stated_prices():
    hardware = Hardware(step=(1, 0.1, 0, 0.5, 2, 3, 0), kv_tokens=99, slots=1, step_tokens=4)
    result = simulate(Trace([7], [6], [2]), hardware)
    prefill = (0.5 * 4 + 3 * 4 * 2) + (1 + 0.1 * 2 + 3 * 2 * 5)
    assert (result.mean_ttft, result.steps) == (pytest.approx(prefill), 3)
    assert result.mean_ttlt == pytest.approx(prefill + 1.1 + 2 * 7)


@pytest.mark.parametrize("lookahead", [1, 8])
@pytest.mark.parametrize("eviction", ["swap", "recompute"])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_tiny_memory_is_never_exceeded_and_everything_finishes(policy, eviction, lookahead):
    for seed in range(5):
        trace, hardware = random_case(seed)
        sizes = trace.input_tokens + trace.output_tokens
        hardware = replace(hardware, kv_tokens=int(sizes.max()), lookahead=lookahead)
        trace = replace(trace, prompts=None)
        result = simulate(trace, hardware, policy=policy, eviction=eviction, refresh_tokens=8)
        assert result.completed == len(trace)
        assert result.preemptions > 0
        assert result.peak_kv_tokens <= hardware.kv_tokens
        assert (result.ttft > 0).all()
        assert (result.ttlt - result.ttft >= (trace.output_tokens - 1) * hardware.step[0]).all()
        assert (result.computed_tokens == (sizes - 1).sum()) == (eviction == "swap")


def test_the_guard_bounds_the_wait_of_a_large_request():
    arrivals = np.maximum(np.arange(3000) - 5, 0) * 1.9  # a little more than the server can do
    inputs = np.where(np.arange(3000) == 5, 1000, 1)
    trace = Trace(arrivals, inputs, np.full(3000, 2))
    assert simulate(trace, ONE_TOKEN_A_SECOND, guard_seconds=math.inf).ttlt[5] > 5000
    assert simulate(trace, ONE_TOKEN_A_SECOND).ttlt[5] < 200


def test_no_request_is_ranked_with_the_length_of_an_unfinished_one():
    trace, hardware = random_case(0)
    ends = trace.arrivals + (first := simulate(trace, hardware)).ttlt
    cut = np.median(ends)
    longer = replace(trace, output_tokens=trace.output_tokens + 3 * (ends > cut))
    second = simulate(longer, hardware)
    assert np.array_equal(second.ttlt[ends < cut], first.ttlt[ends < cut])


def test_results_follow_the_order_of_the_rows():
    trace, hardware = random_case(1)
    columns = (trace.arrivals, trace.input_tokens, trace.output_tokens)
    backward = Trace(*(column[::-1] for column in columns), prompts=trace.prompts[::-1])
    assert np.array_equal(simulate(backward, hardware).ttlt[::-1], simulate(trace, hardware).ttlt)


def test_capacity_is_the_rate_of_a_server_that_never_idles():
    trace = Trace([0, 500, 900], [1, 1, 1], [2, 4, 6])
    assert capacity(trace, ONE_TOKEN_A_SECOND) == pytest.approx(1 / 4)
    assert trace.at_rate(1 / 4.5).arrivals.tolist() == [0, 5, 9]


def test_bad_settings_are_named():
    trace = Trace([0, 1], [5, 50_000], [1, 1])
    with pytest.raises(ValueError, match="request 1: a request of 50,001 tokens can never fit"):
        simulate(trace, GPU)
    with pytest.raises(ValueError, match="policy must be one of fcfs"):
        simulate(trace, GPU, policy="lifo")
    with pytest.raises(ValueError, match="a file or one of rtx4090"):
        simulate(trace, "abacus")


def test_a_trace_from_a_file_can_go_to_another_process():
    trace = Trace.read(Path(__file__).parents[3] / "examples/trace.csv")
    assert pickle.loads(pickle.dumps(trace)).arrivals.tolist() == trace.arrivals.tolist()
