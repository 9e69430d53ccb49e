"""FCFS against SageSched in transformers' continuous batching, by the clock."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import ContinuousBatchingConfig, GenerationConfig

from stanchion.common.lm.loading import load_model
from stanchion.serve.scheduling import Scheduler
from stanchion.serve.scheduling.transformers import registered

MODEL, SLOTS, LOAD = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 0.95
# Two kinds of request with one limit, so that only the history tells their lengths apart.
_TEMPLATES = (
    "Answer in one short sentence, and then stop at once. What is the name of the capital of {}?",
    "Write a long and detailed guide for a traveller who wants to spend a whole month in {}.",
)
_COUNTRIES = (
    "France Japan Italy Egypt Spain Peru Germany China Greece Cuba Norway Kenya Ireland Austria "
    "Thailand Poland Portugal Chile Sweden Canada Brazil India Mexico Finland Denmark Hungary "
    "Morocco Vietnam Iceland Nepal Ghana Belgium Argentina Australia Croatia Colombia"
)


def race_on_transformers(*, quick: bool) -> dict[str, Any]:
    """A first batch fills the history and measures the capacity; other prompts are then timed."""
    model, tokenizer = load_model(MODEL)
    taught, timed, limit = (4, 4, 12) if quick else (24, 48, 128)
    texts = [template.format(country) for country in _COUNTRIES.split() for template in _TEMPLATES]
    chats = [[{"role": "user", "content": text}] for text in texts[: taught + timed]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    greedy = GenerationConfig(
        do_sample=False, max_new_tokens=limit, eos_token_id=tokenizer.eos_token_id
    )
    rng = np.random.default_rng(0)
    served = [prompts[taught + k] for k in rng.permutation(timed)]
    _serve(model, greedy, "fifo", prompts[:1], [0])  # warms up
    with registered(Scheduler(), tokenizer=tokenizer) as name:
        seconds, _ = _serve(model, greedy, name, prompts[:taught], np.zeros(taught))
        arrivals = np.sort(rng.uniform(0, timed * max(seconds) / taught / LOAD, timed))
        ours, answers = _serve(model, greedy, name, served, arrivals)
    theirs, expected = _serve(model, greedy, "fifo", served, arrivals)
    return {
        "model": MODEL,
        "ttlt": {"fcfs": theirs, "sagesched": ours},
        "output_tokens": [*map(len, answers)],
        "equal_answers": sum(a == b for a, b in zip(answers, expected, strict=True)),
    }


def _serve(
    model: Any, greedy: Any, scheduler: str, prompts: Sequence[list[int]], arrivals: Any
) -> tuple[list[float], list[list[int]]]:
    batching = ContinuousBatchingConfig(
        scheduler_type=scheduler,
        max_requests_per_batch=SLOTS,
        num_blocks=1024,
        page_size=16,
        max_batch_tokens=256,
    )
    done: dict[int, tuple[float, list[int]]] = {}
    with model.continuous_batching_context_manager(
        greedy, continuous_batching_config=batching
    ) as engine:
        started, sent = time.monotonic(), 0
        while len(done) < len(prompts):
            while sent < len(prompts) and started + arrivals[sent] <= time.monotonic():
                engine.add_request(prompts[sent], str(sent))
                sent += 1
            result = engine.get_result(timeout=0.02)
            if result is None and engine.is_running():
                continue
            if result is None or result.error:
                raise RuntimeError(f"the engine failed: {result and result.error}")
            number = int(result.request_id)
            done[number] = time.monotonic() - started - arrivals[number], result.generated_tokens
    return [done[k][0] for k in sorted(done)], [done[k][1] for k in sorted(done)]
