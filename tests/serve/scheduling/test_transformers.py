import pytest
from transformers import ContinuousBatchingConfig, GenerationConfig

from stanchion.serve.scheduling import Scheduler
from stanchion.serve.scheduling.transformers import _Adapter, registered

PAGES = {"page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size": 16}


def serve(model, name, requests, later=(), **options):
    """Answers by request, in the order of their ends. `later` arrive once the engine is at work."""
    options = {"num_blocks": 64, **PAGES, "max_requests_per_batch": 2} | options
    batching = ContinuousBatchingConfig(scheduler_type=name, max_batch_tokens=64, **options)
    greedy, answers = GenerationConfig(do_sample=False, eos_token_id=2), {}
    with model.continuous_batching_context_manager(
        greedy, continuous_batching_config=batching
    ) as engine:

        def submit(batch):
            for key, tokens, limit in batch:
                engine.add_request(tokens, key, max_new_tokens=limit, streaming=True)

        submit(requests)
        expected = len(requests) + len(later)
        while len(answers) < expected:
            result = engine.get_result(timeout=120)
            assert result.error is None
            if result.request_id == requests[-1][0]:
                submit(later)
                later = ()
            if result.is_finished():
                answers[result.request_id] = result.generated_tokens
    return answers


def test_short_requests_displace_long_ones_and_no_token_changes(smollm):
    model, tokenizer = smollm
    start = "Here is a long list of the rivers of Europe, from the longest to the shortest:"
    long = [(f"long {k}", tokenizer.encode(f"{start} {k}."), 24) for k in (1, 2)]
    short = [(f"short {k}", tokenizer.encode(f"{k} plus {k} is"), 3) for k in (1, 2)]
    in_turn = serve(model, "fifo", long, short)
    scheduler = Scheduler(guard_seconds=600)
    with registered(scheduler, tokenizer=tokenizer) as name:
        by_index = serve(model, name, long, short)
    assert by_index == in_turn
    assert next(iter(in_turn)).startswith("long")
    assert [key.split()[0] for key in by_index] == ["short", "short", "long", "long"]
    assert (len(scheduler), len(scheduler.predictor)) == (0, 4)


@pytest.mark.parametrize("blocks", [5, 6])
def test_requests_that_memory_forces_to_start_anew_give_the_same_tokens(
    small_model, blocks, monkeypatch
):
    model = small_model()
    requests = [(str(k), [*range(3 + k, 30 - k)], 40 - 3 * k) for k in range(8)]
    expected = serve(model, "fifo", requests)
    added, add = [], _Adapter.add_waiting_request
    monkeypatch.setattr(_Adapter, "add_waiting_request", lambda *a: added.append(add(*a)))
    with registered(scheduler := Scheduler(refresh_tokens=4)) as name:
        assert serve(model, name, requests, num_blocks=blocks, max_requests_per_batch=4) == expected
    assert (len(scheduler), len(scheduler.predictor)) == (0, 8)
    assert len(added) > 8


def test_a_cancelled_request_is_forgotten(small_model):
    with registered(scheduler := Scheduler()) as name:
        batching = ContinuousBatchingConfig(
            scheduler_type=name, num_blocks=512, max_batch_tokens=64, **PAGES
        )
        endless = GenerationConfig(do_sample=False, eos_token_id=-1)
        with small_model().continuous_batching_context_manager(
            endless, continuous_batching_config=batching
        ) as engine:
            engine.add_request([5, 6], "left", max_new_tokens=5000, streaming=True)
            engine.get_result(timeout=60)
            engine.cancel_request("left")
            engine.add_request([7], "stayed", max_new_tokens=3)
    assert (len(scheduler), scheduler.predictor.predict().tolist()) == (0, [3])


def test_a_stopped_engine_leaves_no_request_behind(small_model):
    with registered(scheduler := Scheduler()) as name:
        batching = ContinuousBatchingConfig(
            scheduler_type=name, num_blocks=512, max_batch_tokens=64, **PAGES
        )
        endless = GenerationConfig(do_sample=False, eos_token_id=-1)
        with small_model().continuous_batching_context_manager(
            endless, continuous_batching_config=batching
        ) as engine:
            engine.add_request([5, 6], "cut off", max_new_tokens=5000, streaming=True)
            engine.get_result(timeout=60)
            assert len(scheduler) == 1
            engine.stop(hard_stop=True)
    assert (len(scheduler), len(scheduler.predictor)) == (0, 0)
