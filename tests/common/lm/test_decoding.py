from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

from stanchion import Sampling
from stanchion.common.lm.decoding import draw

PROBABILITIES = np.array([0.05, 0.3, 0, 0.1, 0.25, 0.02, 0.28])


class Dice:
    """A language whose tokens are independent."""

    def start(self, prompts):
        return torch.tensor(PROBABILITIES).log().expand(len(prompts), -1)

    def step(self, parents, tokens):
        return torch.zeros(len(tokens), 1), self.start(tokens)


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [(1, 1, PROBABILITIES), (2, 1, PROBABILITIES**0.5), (1, 0.6, [0, 30, 0, 0, 25, 0, 28])],
)
def test_pairs_of_tokens_follow_the_models_distribution(temperature, top_p, weights):
    sampling = Sampling(samples=200, temperature=temperature, top_p=top_p, max_tokens=2)
    results = draw(Dice(), [(k,) for k in range(100)], [True] * 100, sampling, lambda *_: False)
    assert {answers[-1].tokens for answers in results} == {(1, 1)}
    counts = Counter(answer.tokens for answers in results for answer in answers[:-1])
    observed = np.array([[counts[first, second] for second in range(7)] for first in range(7)])
    expected = 20000 * np.outer(weights, weights) / sum(weights) ** 2
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 0.01
