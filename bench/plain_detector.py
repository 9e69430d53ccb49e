"""AvgWD and EigenWD as one would first write them: `generate` or a forward call, then POT.

The peer of the detector's benchmark, and the oracle of its tests.
"""

import math
from collections import Counter
from itertools import combinations, takewhile
from typing import Any

import numpy as np
import ot
import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList


def scores(clouds: list[np.ndarray]) -> dict[str, float]:
    width = clouds[0].shape[1]
    projection = np.random.default_rng(2023).normal(size=(width, 128)) / np.sqrt(128)
    projected = [c @ projection if width > 128 else c.astype(np.float64) for c in clouds]
    distances = np.zeros((len(clouds), len(clouds)))
    for i, j in combinations(range(len(clouds)), 2):
        if clouds[i] is not clouds[j]:
            cost = ot.emd2([], [], ot.dist(projected[i], projected[j]))
            distances[i, j] = distances[j, i] = np.sqrt(cost)
    bandwidth = np.median(distances[distances > 0]) if distances.any() else 1
    similarity = np.exp(-(distances**2) / (2 * (bandwidth**2 + 1e-6))) + 1e-6 * np.eye(len(clouds))
    singular = np.linalg.svd(similarity, compute_uv=False)
    return {
        "avg_wd": float(distances.sum() / (len(clouds) * (len(clouds) - 1))),
        "eigen_wd": float((singular**0.1).sum() ** 10 / np.linalg.norm(singular)),
    }


@torch.no_grad()
def read(model: Any, prompt: list[int], answers: list[list[int]]) -> list[np.ndarray]:
    """One padded batch, without the output head. Equal answers get one array."""
    sequences = pad_sequence(
        [torch.tensor(prompt + answer) for answer in answers], batch_first=True
    )
    layers = model.base_model(sequences, output_hidden_states=True, use_cache=False).hidden_states
    states = layers[(len(layers) - 1) // 2][:, len(prompt) :].float().numpy()
    clouds = {tuple(a): row[: len(a)] for a, row in zip(answers, states, strict=True)}
    return [clouds[tuple(answer)] for answer in answers]


def generate(
    model: Any, tokenizer: Any, prompt: list[int], *, samples: int, max_tokens: int, ends: list[int]
) -> dict[str, Any]:
    """The greedy answer and the samples. It uses the detector's random numbers, at seed 0, so
    both draw the same answers and have the same work to do."""
    rng = np.random.default_rng([0, *prompt])

    def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        side = math.ceil(logits.shape[1] ** 0.5)
        blocks = pad(logits.softmax(-1), (0, side**2 - logits.shape[1])).view(samples, side, side)
        noise = torch.from_numpy(rng.standard_exponential((samples, 2, side)))
        block = (blocks.sum(-1) / noise[:, 0]).argmax(-1)
        tokens = block * side + (blocks[range(samples), block] / noise[:, 1]).argmax(-1)
        return torch.full_like(logits, -torch.inf).scatter(1, tokens[:, None], 0)

    def run(count: int, length: int, processors: list[Any]) -> tuple[list[tuple[int, ...]], Any]:
        inputs = torch.tensor([prompt] * count)
        config = GenerationConfig(
            max_new_tokens=length,
            do_sample=False,
            eos_token_id=ends,
            pad_token_id=ends[0],
            return_dict_in_generate=True,
            output_hidden_states=bool(processors),
        )
        output = model.generate(
            inputs, config, LogitsProcessorList(processors), attention_mask=torch.ones_like(inputs)
        )
        rows = output.sequences[:, len(prompt) :][:, :max_tokens].tolist()
        return [tuple(takewhile(lambda t: t not in ends, row)) for row in rows], output

    def text(tokens: tuple[int, ...]) -> str:
        return str(tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    (greedy,), _ = run(1, max_tokens, [])
    # One step more than is kept, since a token's state appears when it is the input.
    answers, output = run(samples, max_tokens + 1, [choose])
    layer = (len(output.hidden_states[0]) - 1) // 2
    states = torch.cat([step[layer] for step in output.hidden_states[1:]], dim=1).float().numpy()
    clouds: dict[str, np.ndarray] = {}
    for answer, _ in Counter(answers).most_common():
        clouds.setdefault(text(answer), states[answers.index(answer), : len(answer)])
    texts = [text(answer) for answer in answers]
    return {"response": text(greedy), "samples": texts, **scores([clouds[t] for t in texts if t])}
