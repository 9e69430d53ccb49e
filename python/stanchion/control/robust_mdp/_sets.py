"""Uncertainty sets: what the adversary may choose."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from math import prod
from typing import Literal

import numpy as np

from stanchion._arrays import Floats
from stanchion._options import check_choice, check_number
from stanchion.control._mdp import MDP
from stanchion.control.robust_mdp._model import Model, before, by_state, sums

_MOST_ROUNDS = 1000  # of the adversary's policy iteration, which usually takes under ten


class Finite:
    """One of these MDPs is true, as a whole. They must have the same states and actions."""

    def __init__(self, models: Iterable[MDP]) -> None:
        self._models = _checked(models)
        self._layout = self._models[0].layout

    def _candidates(self, policy: Floats, discount: float) -> list[tuple[Model, Floats]]:
        return [(model, model.values(policy, discount)) for model in self._models]

    @cached_property
    def _has_one_kernel(self) -> bool:
        first = self._layout.transitions
        return all(abs(m.layout.transitions - first).max() < 1e-14 for m in self._models[1:])

    @cached_property
    def _is_rectangular(self) -> bool:
        """Whether it holds every combination of the rows that it has."""
        keys = [_row_keys(model.layout) for model in self._models]
        return len(set(keys)) == prod(len(set(row)) for row in zip(*keys, strict=True))


class Independent(ABC):
    """The adversary chooses anew in each state, and so faces an MDP of its own."""

    _layout: MDP

    @abstractmethod
    def _response(self, values: Floats, policy: Floats, discount: float) -> Model:
        """The worst model for one step."""

    def _candidates(self, policy: Floats, discount: float) -> list[tuple[Model, Floats]]:
        model = self._response(np.zeros(self._layout.transitions.shape[1]), policy, discount)
        for _ in range(_MOST_ROUNDS):
            values = model.values(policy, discount)
            current, model = model, self._response(values, policy, discount)
            losses = policy * (current.q(values, discount) - model.q(values, discount))
            if by_state(self._layout, losses).max() <= 1e-11 * abs(values).max():
                return [(model, values)]
        raise FloatingPointError(f"the worst model was still changing after {_MOST_ROUNDS} rounds")


class Rectangular(Independent):
    """The adversary mixes these MDPs' rows, each with its reward.

    Args:
        by: "pair" lets it choose for each state and action (sa-rectangular). With "state", one
            model holds for all actions of a state (s-rectangular).
    """

    def __init__(self, models: Iterable[MDP], *, by: Literal["pair", "state"] = "pair") -> None:
        check_choice("by", by, ("pair", "state"))
        self._models, self._by = _checked(models), by
        self._layout = self._models[0].layout

    def _qs(self, values: Floats, discount: float) -> Floats:
        return np.array([model.q(values, discount) for model in self._models])

    def _response(self, values: Floats, policy: Floats, discount: float) -> Model:
        qs, layout = self._qs(values, discount), self._layout
        if self._by == "pair":
            chosen = qs.argmin(0)
        else:
            chosen = by_state(layout, policy * qs).argmin(0)[layout.states]
        parts = [
            [part[chosen[m.rows] == k] for part in (m.rows, m.successors, m.probabilities)]
            for k, m in enumerate(self._models)
        ]
        rows, successors, chances = map(np.concatenate, zip(*parts, strict=True))
        rewards = np.array([model.rewards for model in self._models])[chosen, range(len(chosen))]
        return Model(layout, rows, successors, chances, rewards)


class L1Ball(Independent):
    """Each row's probabilities lie within this L1 distance of the MDP's. Rewards do not change.

    Args:
        keep_support: Whether probability may move only to a row's own successors.
    """

    def __init__(self, mdp: MDP, *, radius: float, keep_support: bool = False) -> None:
        (self._model,), self._layout, self._keeps_support = _checked([mdp]), mdp, keep_support
        # An episode that has ended stays so.
        self._budgets = check_number("radius", radius, "[0, 2]") / 2 * (mdp.states != mdp.end)

    def _response(self, values: Floats, policy: Floats, discount: float) -> Model:
        layout, rows, successors, chances, rewards = self._model
        ranks = np.empty(len(values), np.intp)
        ranks[np.argsort(-values)] = np.arange(len(values))
        order = np.argsort(rows * len(values) + ranks[successors], kind="stable")
        successors, chances = successors[order], chances[order]
        taken = np.clip(self._budgets[rows] - before(rows, chances), 0, chances)
        if self._keeps_support:
            targets = successors[layout.transitions.indptr[1:] - 1]
        else:
            targets = np.full(len(rewards), values.argmin())
        return Model(
            layout,
            np.append(rows, np.arange(len(rewards))),
            np.append(successors, targets),
            np.append(chances - taken, sums(rows, taken, len(rewards))),
            rewards,
        )


Uncertainty = Finite | Rectangular | L1Ball


def _checked(models: Iterable[MDP]) -> list[Model]:
    if isinstance(models, MDP) or not (mdps := list(models)):
        raise ValueError(f"models must be a list of one or more MDPs, got {models!r}")
    for number, mdp in enumerate(mdps):
        if not isinstance(mdp, MDP):
            raise TypeError(f"a model must be an MDP, got {type(mdp).__name__}")
        if not np.array_equal([mdp.states, mdp.actions], [mdps[0].states, mdps[0].actions]):
            raise ValueError(f"models must share their states and actions, but {number} differs")
    return [Model.of(mdp) for mdp in mdps]


def _row_keys(mdp: MDP) -> tuple[tuple[float, bytes, bytes], ...]:
    matrix = mdp.transitions
    parts = (np.split(part, matrix.indptr[1:-1]) for part in (matrix.indices, matrix.data))
    return tuple(
        (reward, successors.tobytes(), chances.tobytes())
        for reward, successors, chances in zip(mdp.rewards, *parts, strict=True)
    )
