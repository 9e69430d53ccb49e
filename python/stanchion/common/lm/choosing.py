"""The next token of each sample, from random numbers that its prompt and the seed decide."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from stanchion.common.lm.batching import Tokens
from stanchion.common.lm.messages import Sampling

NOT_FINITE = -1  # in place of a token


class Noise:
    """A prompt's does not depend on its place in a file or batch, or on the device."""

    def __init__(self, prompts: Sequence[Tokens], sampling: Sampling, vocabulary: int) -> None:
        self._generators = [np.random.default_rng([sampling.seed, *prompt]) for prompt in prompts]
        self._shape = sampling.samples, 2, math.isqrt(vocabulary - 1) + 1

    def next(self, prompt: int) -> NDArray[np.float32]:
        """A row for each sample."""
        return self._generators[prompt].standard_exponential(self._shape).astype(np.float32)


def require_finite(token: int) -> None:
    if token == NOT_FINITE:
        raise ValueError("the model's logits are not finite; try float32 or bfloat16")


def choose(
    logits: Tensor, rows: Tensor, is_greedy: Tensor, noise: Tensor | None, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """A token from each of these rows of the logits, and its surprisal. Without noise, greedy."""
    log_probabilities = logits.float().log_softmax(dim=-1)
    tokens = log_probabilities.argmax(dim=-1)[rows]
    if noise is not None:
        tokens = torch.where(is_greedy, tokens, _sample(log_probabilities, rows, noise, sampling))
    surprisals = -log_probabilities[rows, tokens.clamp(max=logits.shape[1] - 1)]
    return tokens.masked_fill_(surprisals.isnan(), NOT_FINITE), surprisals


def _sample(log_probabilities: Tensor, rows: Tensor, noise: Tensor, sampling: Sampling) -> Tensor:
    # The largest probability divided by exponential noise is an exact sample. Unlike a search of
    # the cumulative sums, it is hardly ever tipped by rounding, which differs between batches.
    # Choosing a block of tokens first needs noise for only twice the root of the vocabulary.
    probabilities, side = (
        (log_probabilities / sampling.temperature).softmax(dim=-1),
        noise.shape[-1],
    )
    if sampling.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        ranked.masked_fill_(ranked.cumsum(dim=-1) - ranked >= sampling.top_p, 0)
        probabilities.scatter_(1, order, ranked)
    # All blocks but the last are whole, so only that one needs zeros.
    whole = probabilities.shape[1] // side
    blocks = probabilities[:, : whole * side].unflatten(1, (whole, side))
    last = pad(probabilities[:, whole * side :], (0, (whole + 1) * side - probabilities.shape[1]))
    sums = torch.cat([blocks.sum(dim=-1), last.sum(dim=-1, keepdim=True)], 1)[rows, :side]
    outer, inner = noise.unbind(dim=1)
    block = (sums / outer[:, : sums.shape[1]]).argmax(dim=-1)
    chosen = torch.where(
        (block == whole)[:, None], last[rows], blocks[rows, block.clamp(max=whole - 1)]
    )
    return torch.add(block * side, (chosen / inner).argmax(dim=-1))
