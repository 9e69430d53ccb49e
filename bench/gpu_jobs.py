"""Whole jobs on a GPU, on models of real shapes whose weights are random.

GPU hosts are often offline. Random weights give true times and memory, and say nothing of quality.
"""

import gc
import string
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from bench import measure
from bench.contest import Result, speed_ups
from stanchion import ops
from stanchion.audit.hallucination import Detector
from stanchion.audit.hallucination._scores import DIMENSIONS, projection
from stanchion.audit.hallucination._settings import SAMPLES
from stanchion.common.lm.loading import decoder_blocks
from stanchion.common.lm.states import catch

PACKAGES = ("torch", "transformers", "triton")
# Llama's width, MLP, layers, heads and heads of keys.
SHAPES = {"8B": (4096, 14336, 32, 32, 8), "1B": (2048, 8192, 16, 32, 8)}
VOCABULARY = 128_256
# Rows, the tokens of their context and of each given sample, and those of a drawn one.
DETECTIONS = {
    "64 tokens": (64, 0, 0, 64),
    "one question": (1, 0, 0, 64),
    "2,000 in and 256 out": (4, 2000, 0, 256),
    "ten given samples of 200": (16, 0, 200, 64),
}
EMBEDDINGS = 200_000, 1024
ROUNDS = 2

Rows = list[dict[str, Any]]
Contenders = Mapping[str, Callable[[Any], Any]]


def run(_: Namespace) -> Iterator[Result]:
    gpu = torch.device("cuda", torch.cuda.current_device())
    for case in CASES:
        for result in case(gpu):
            yield replace(result, job=f"{result.job} on {torch.cuda.get_device_name(gpu)}")
        gc.collect()  # the case's model, which hooks keep alive
        torch.cuda.empty_cache()


def llama(size: str, gpu: torch.device) -> tuple[Any, Any]:
    """Its tokenizer reads a token for each character, and can write any token of the model."""
    others = (f"<{k}>" for k in range(VOCABULARY - len(string.printable) - 1))
    numbers = {text: k for k, text in enumerate(["<s>", *string.printable, *others])}
    reader = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, []))
    reader.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=reader, eos_token="<s>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<s>{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    sizes: dict[str, Any] = dict(zip(names.split(), SHAPES[size], strict=True))
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, max_position_embeddings=2**17, eos_token_id=0, **sizes
    )
    torch.manual_seed(0)
    with gpu if torch.cuda.is_available() else nullcontext():  # tests have a stand-in
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.to(gpu).eval(), tokenizer


def words(rng: np.random.Generator, characters: int) -> str:
    inner = rng.choice([*string.ascii_lowercase, *" " * 5], characters - 2)
    return f"a{''.join(inner)}z"


def made_up_rows(count: int, context: int, samples: int, seed: int) -> Rows:
    """The length of the context, and of given samples, is in characters. 0 is for none."""
    rng = np.random.default_rng(seed)
    rows: Rows = [
        {"question": words(rng, context + int(rng.integers(15, 30)))} for _ in range(count)
    ]
    for row in rows if samples else ():
        row["samples"] = [words(rng, samples) for _ in range(SAMPLES)]
    return rows


def detectors(model: Any, tokenizer: Any, max_tokens: int) -> Contenders:
    """The peer takes all rows as one batch, and has our kernel for the distances."""
    detector = Detector(
        model, tokenizer=tokenizer, fast=True, instruction="", max_tokens=max_tokens
    )
    block = (blocks := decoder_blocks(model))[len(blocks) // 2]
    matrix = torch.tensor(projection(model.config.hidden_size, DIMENSIONS)).float().to(model.device)
    encode = partial(tokenizer, add_special_tokens=False, return_tensors="pt", padding=True)
    tokenizer.pad_token = tokenizer.eos_token

    def ours(rows: Rows) -> Rows:
        scored = [*detector.score_rows(rows)]
        if errors := [row["detect_error"] for row in scored if row["detect_error"]]:
            raise RuntimeError(errors[0])
        return scored

    def drawn(prompts: list[str]) -> torch.Tensor:
        kept: list[torch.Tensor] = []
        with block.register_forward_pre_hook(lambda _, given: kept.append(given[0][:, -1:])):
            tokens = model.generate(
                **encode(prompts, padding_side="left").to(model.device),
                generation_config=transformers.GenerationConfig(pad_token_id=0, eos_token_id=0),
                **{"do_sample": True, "top_k": 0, "repetition_penalty": 1.0},
                suppress_tokens=None,
                num_return_sequences=SAMPLES + 1,
                max_new_tokens=max_tokens + 1,  # a token's state appears when it is the input
            )
        tokenizer.batch_decode(tokens[:, -len(kept) :].tolist())
        return torch.cat(kept[1:], 1)

    def read(prompts: list[str], rows: Rows) -> torch.Tensor:
        texts = [p + text for p, row in zip(prompts, rows, strict=True) for text in row["samples"]]
        inputs = encode(texts, padding_side="left").to(model.device)
        (states,) = catch(model, {**inputs, "use_cache": False}, entering=[block]).entering
        return states[:, -len(rows[0]["samples"][0]) :]

    @torch.no_grad()
    def plain(rows: Rows) -> Any:
        chats = [[{"role": "user", "content": row["question"]}] for row in rows]
        prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        states = read(prompts, rows) if "samples" in rows[0] else drawn(prompts)
        groups = (states.float() @ matrix).unflatten(0, (len(rows), -1))
        return [distances.tolist() for distances in ops.wasserstein_matrices(groups)]

    return {"ours": ours, "transformers": plain}


def detection(gpu: torch.device) -> Iterator[Result]:
    model, tokenizer = llama("8B", gpu)
    for size, (count, context, samples, max_tokens) in DETECTIONS.items():
        fresh = partial(made_up_rows, count, context, samples)
        contenders = detectors(model, tokenizer, max_tokens)
        yield _timed("Detect", f"8B, {size}", contenders, fresh, gpu, per=count, unit="a row")


def editing(gpu: torch.device) -> Iterator[Result]:
    from stanchion.repair.editing import Editor, Fact

    (model, tokenizer), rng = llama("8B", gpu), np.random.default_rng(0)
    text = [words(rng, 512) for _ in range(SHAPES["8B"][0] // 16)]
    editor = Editor(model, tokenizer=tokenizer, text=text, cache=False)

    def fresh(count: int, _: int) -> list[Fact]:
        return [Fact("{} is in", words(rng, 8), words(rng, 3)) for _ in range(count)]

    for count in (1, 16):
        size, contenders = f"8B, {count} a call", {"ours": editor.add}
        yield _timed("Add facts", size, contenders, partial(fresh, count), gpu, count, "a fact")


def unlearning(gpu: torch.device) -> Iterator[Result]:
    from stanchion.repair.unlearning import unlearn_language_model

    rng = np.random.default_rng(0)
    pairs = [(words(rng, 20), words(rng, 40)) for _ in range(80)]

    def three_steps(model: Any, tokenizer: Any, _: None) -> None:
        unlearn_language_model(model, pairs[:16], pairs[16:], tokenizer=tokenizer, max_steps=3)

    for size in SHAPES:
        yield _timed(
            "Unlearn",
            f"{size}, 3 steps",
            {"ours": partial(three_steps, *llama(size, gpu))},
            lambda _: None,
            gpu,
        )


def merging(gpu: torch.device) -> Iterator[Result]:
    from stanchion.repair.merging import ContinualMerger

    base = torch.randn(SHAPES["8B"][:2], device=gpu, dtype=torch.bfloat16) / 50

    def merge(tasks: list[torch.Tensor]) -> Any:
        merger = ContinualMerger({"mlp.weight": base})
        for name, weight in zip("ab", tasks, strict=True):
            merger.add(name, {"mlp.weight": weight})
        return merger.merged()

    def fresh(_: int) -> list[torch.Tensor]:
        return [base + torch.randn_like(base) / 500 for _ in range(2)]

    yield _timed("Merge two tasks", "one MLP matrix of 8B", {"ours": merge}, fresh, gpu)


def adapter(gpu: torch.device) -> Iterator[Result]:
    from stanchion.serve.embeddings import Adapter

    rows, width = EMBEDDINGS

    def fresh(_: int) -> tuple[torch.Tensor, torch.Tensor]:
        old = torch.randn(rows, width, device=gpu)
        return old.flip(1) + torch.randn_like(old) / 10, old

    contenders: Contenders = {
        "ours": lambda pair: Adapter().fit(*pair),
        "one SVD": lambda pair: torch.linalg.svd(pair[0].T @ pair[1]),
    }
    yield _timed("Fit an adapter", f"{rows:,}×{width:,}", contenders, fresh, gpu)


CASES: list[Callable[[torch.device], Iterator[Result]]] = [
    detection,
    editing,
    unlearning,
    merging,
    adapter,
]


def _timed(
    job: str,
    size: str,
    contenders: Contenders,
    fresh: Callable[[int], Any],
    gpu: torch.device,
    per: int = 1,
    unit: str = "",
) -> Result:
    """The memory is the GPU's peak, with the model, for whichever contender needs the most."""
    torch.cuda.reset_peak_memory_stats(gpu)
    found = measure.race_on_gpu(contenders, fresh, ROUNDS, gpu)[0]
    seconds = {name: taken / per for name, taken in found.items()}
    return Result(
        job=job,
        size=size,
        unit=unit,
        seconds=measure.quartiles(seconds),
        speed_ups=speed_ups(seconds),
        peak_megabytes=torch.cuda.max_memory_allocated(gpu) / 2**20,
        targets={"transformers": 2} if "transformers" in contenders else {},
    )
