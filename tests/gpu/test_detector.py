"""The detector's routes for a GPU: a CPU's answers, with less traffic than in generate."""

from functools import partial
from itertools import chain

import pytest
import torch

from stanchion import Sampling
from stanchion.common.lm import forest
from stanchion.common.lm.runner import Runner
from tests.architectures import ARCHITECTURES, WINDOW, save_tiny
from tests.gpu.fixtures import HAS_GPU
from tests.gpu.traffic import Traffic

TRIAL = tuple(range(30, 60))
SAMPLING = Sampling(samples=3, temperature=1, top_p=0.9, max_tokens=6)


def ends(answer, token):
    return token % 3 == 0


def prompts_of(*lengths):
    return [tuple(range(3 + k, 3 + k + length)) for k, length in enumerate(lengths)]


def assert_same(found, expected):
    for own, other in zip(chain(*found), chain(*expected), strict=True):
        assert (own.tokens, own.truncated) == (other.tokens, other.truncated)
        assert own.surprisal == pytest.approx(other.surprisal, abs=0.01)
        if own.tokens:
            assert (own.states.cpu() - other.states).norm() < 1e-3 * other.states.norm()


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_architecture_draws_and_reads_in_one_batch(gpu, small_tokenizer, tmp_path, kind):
    host, device = (save_tiny(kind, small_tokenizer, tmp_path)[0] for _ in range(2))
    if kind in ("qwen3_moe", "gpt_oss") and not HAS_GPU:  # or they would ask which chip it is
        device.set_experts_implementation("eager")
    plain, runner = Runner(host, TRIAL, 2), Runner(device.to(gpu), TRIAL, 2)
    for longest in (20, WINDOW + 20):
        prompts, greedy = prompts_of(5, longest, 9, 5, 7), [True, False, True, True, False]
        found = runner.draw(prompts, SAMPLING, ends, greedy)
        assert_same(found, plain.draw(prompts, SAMPLING, ends, greedy))
        sequences = [prompt + answer for answer in [(7, 8, 9), (7, 9)] for prompt in prompts]
        lengths = [3] * 5 + [2] * 5
        for own, other in zip(*(r.read(sequences, lengths) for r in (runner, plain)), strict=True):
            assert (own.cpu() - other).norm() < 1e-3 * other.norm()
        with Traffic(device) as traffic:
            runner.draw(prompts, SAMPLING, ends, greedy)
            runner.read(sequences, lengths)
        if kind != "llama4" or longest < WINDOW:  # which scales a token by its place in the batch
            assert traffic.counts["forward calls"] <= SAMPLING.max_tokens + 2
    assert bool(runner._longest_in_forest) == bool(plain.longest_in_tree)


def test_batches_follow_the_free_memory_and_halve_when_it_runs_out(gpu, small_model, monkeypatch):
    prompts, runner = prompts_of(*[6] * 12), Runner(small_model().to(gpu), TRIAL, 1)
    draw, start = partial(runner.draw, prompts, SAMPLING, ends), forest.ForestPass.start
    expected, sizes, most = Runner(small_model(), TRIAL, 1).draw(prompts, SAMPLING, ends), [], 12
    assert_same(draw(), expected)

    def limited(self, batch):
        sizes.append(len(batch))
        if len(batch) > most:
            raise torch.OutOfMemoryError
        return start(self, batch)

    monkeypatch.setattr(forest.ForestPass, "start", limited)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
        patch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
        assert_same(draw(), expected)
    most = 4
    assert_same(draw(), expected)
    draw()
    assert sizes == [1] * 12 + [12, 6] + [3] * 8
    most = 0
    with pytest.raises(torch.OutOfMemoryError):
        draw()


@pytest.mark.parametrize("case", ["short", "context", "hybrid", "given"])
def test_there_is_no_more_traffic_than_in_batched_generate(
    gpu, small_tokenizer, tmp_path, monkeypatch, case
):
    """`pytest -s` prints the counts for a row."""
    detection = pytest.importorskip("bench.gpu_jobs")
    from stanchion.ops._gpu import wasserstein

    model, tokenizer = save_tiny("lfm2" if case == "hybrid" else "llama", small_tokenizer, tmp_path)
    # Launches are not counted, and the interpreter would take minutes for these costs.
    monkeypatch.setattr(wasserstein, "launch_triton", lambda *given, **_: given[5].fill_(1))
    rows = detection.made_up_rows(16, 600 * (case == "context"), 40 * (case == "given"), seed=0)
    counts = {}
    for name, score in detection.detectors(model.to(gpu), tokenizer, 32).items():
        score(rows[:2])  # which holds our trials of the model
        with Traffic(model) as traffic:
            score(rows)
        counts[name] = {what: count / len(rows) for what, count in traffic.counts.items()}
    print(case, counts)
    for what in ("forward calls", "waits", "bytes copied"):
        assert 0 < counts["ours"][what] <= counts["transformers"][what], what
