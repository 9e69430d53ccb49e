"""MEMIT and AlphaEdit: one target at the top edited layer, whose miss the layers share."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from stanchion.repair.editing import Descent, Fact, Locator

Floats = NDArray[np.float32]

# Chosen for batch MEMIT on gpt2, on the same unreported facts as our defaults.
LAYERS = (0, 1, 2, 3, 4)
DESCENT = Descent(max_steps=8, tol=0.05, step_length=0.25, max_length=0.6)
TUNED_LAMBDA = 2000.0
# As published for GPT-2 XL.
PUBLISHED_LAMBDA = 20_000.0
ALPHA_EDIT_THRESHOLD, ALPHA_EDIT_RIDGE = 0.02, 10.0


class Rule(Protocol):
    def step(self, keys: Floats, errors: Floats) -> torch.Tensor:
        """The change to one layer, of shape (in, out)."""


class Memit:
    """(λC + KᵀK)⁻¹KᵀR, over the keys of this call alone."""

    def __init__(self, moment: Floats, scale: float = TUNED_LAMBDA) -> None:
        factor = torch.linalg.cholesky(scale * torch.from_numpy(moment).double())
        self._inverse = torch.cholesky_inverse(factor)

    def step(self, keys: Floats, errors: Floats) -> torch.Tensor:
        rows, wanted = torch.from_numpy(keys).double(), torch.from_numpy(errors).double()
        gains = rows @ self._inverse  # Woodbury's form of the same solve
        weights = torch.linalg.solve(gains @ rows.T + torch.eye(len(rows)), wanted)
        return torch.mm(gains.float().T, weights.float())


class AlphaEdit:
    """(Π(KᵀK + earlier keys' KᵀK) + L2·I)⁻¹ΠKᵀR, solved in the basis of the null space Π."""

    def __init__(self, moment: Floats) -> None:
        values, vectors = torch.linalg.eigh(torch.from_numpy(moment))
        # The least value stands for the ridge that the moments come with.
        self._basis = vectors[:, values - values[0] < ALPHA_EDIT_THRESHOLD].double()
        self._gram = ALPHA_EDIT_RIDGE * torch.eye(self._basis.shape[1], dtype=torch.float64)

    def step(self, keys: Floats, errors: Floats) -> torch.Tensor:
        rows = torch.from_numpy(keys).double() @ self._basis
        self._gram += rows.T @ rows
        gains = torch.cholesky_solve(rows.T, torch.linalg.cholesky(self._gram))
        return torch.mm(self._basis @ gains, torch.from_numpy(errors).double()).float()


class Baseline:
    """Edits a GPT-2 in place."""

    def __init__(self, model: Any, tokenizer: Any, rules: Sequence[Rule]) -> None:
        self._model, self._rules = model, rules
        layers = LAYERS[: len(rules)]
        self._top = Locator(model, tokenizer=tokenizer, layers=layers[-1])
        self._all = Locator(model, tokenizer=tokenizer, layers=layers)

    def goals(self, facts: Sequence[Fact]) -> Floats:
        """The top layer's states that give the new answers, on the model as it now is."""
        return np.asarray(self._top.targets(facts, descent=DESCENT).states[:, 0].mean(1))

    def edit(self, facts: Sequence[Fact], goals: Floats) -> None:
        for index, rule in enumerate(self._rules):
            reading = self._all.keys(facts)
            errors = (goals - reading.states[:, -1].mean(1)) / (len(self._rules) - index)
            change = rule.step(reading.keys[:, index].mean(1), errors)
            weight = self._model.transformer.h[LAYERS[index]].mlp.c_proj.weight
            weight.data += change.to(weight)
