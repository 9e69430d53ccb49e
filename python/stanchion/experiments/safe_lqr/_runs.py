"""Each way of learning or setting a gain, on one plant and under one criterion."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize

from stanchion._arrays import Floats
from stanchion.control.safe_lqr import Learned, Policy, System, evaluate, learn, riccati
from stanchion.experiments.safe_lqr._grid import exact_cost
from stanchion.experiments.safe_lqr._plants import ANY_ACTION, STD, Plant

OURS, CLIPPED, LAGRANGIAN, BEST = "truncated", "clipped Gaussian", "Lagrangian", "best of the class"
_DUAL_RATES, _TUNING_SEED, _TEST_SEED = (1, 10, 100, 1000), 100, 200
_NO_NOISE = 1e-9


class Case:
    def __init__(self, plant: Plant, discount: float, *, quick: bool) -> None:
        self._plant, self._discount, self._is_scalar = plant, discount, len(plant.a) == 1
        self._learn = partial(learn, discount=discount, std=STD, steps=40 if quick else 100)
        self._rollouts = 1000 if quick else 8000 if discount < 1 else 2000
        self._riccati = riccati(
            plant.a, plant.b, *map(np.eye, plant.b.shape), discount=discount
        ).gain
        inputs = np.eye(plant.b.shape[1])

        def clipped_step(x: Floats, u: Floats, rng: np.random.Generator) -> Any:
            safe = Policy(-inputs, 1, plant.safe_actions(x)).mode(u)
            return plant.step(x, safe, rng)[:2]

        self._clipping = System(plant.reset, clipped_step)

    def measure(self, seeds: Iterable[int]) -> dict[str, Any]:
        plant, quiet = self._plant, partial(Policy, std=_NO_NOISE, actions=ANY_ACTION)
        dual_rate = min(_DUAL_RATES, key=lambda rate: self._penalised(rate, _TUNING_SEED)[1])
        runs = [self._learners(seed, dual_rate) for seed in seeds]
        fixed = {
            BEST: (plant.system, Policy(self._best_gain(), STD, plant.safe_actions)),
            "truncated, Riccati's gain": (
                plant.system,
                Policy(self._riccati, STD, plant.safe_actions),
            ),
            "our mode": (self._clipping, quiet(runs[0][OURS]["gain"])),
            "clipped Riccati": (self._clipping, quiet(self._riccati)),
            "Riccati": (plant.system, quiet(self._riccati)),
        }
        return {
            "dual_rate": dual_rate,
            "runs": runs,
            "fixed": {name: self._tested(*pair) for name, pair in fixed.items()},
        }

    def _learners(self, seed: int, dual_rate: float) -> dict[str, Any]:
        plant, found = self._plant, {}
        for name, system, actions in [
            (OURS, plant.system, plant.safe_actions),
            (CLIPPED, self._clipping, ANY_ACTION),
        ]:
            started = time.process_time()
            learnt = self._learn(system, actions=actions, gain=0 * self._riccati, seed=seed)
            found[name] = {
                "seconds": time.process_time() - started,
                "steps": plant.steps,
                "training_violations": plant.take_violation_rate(),
                "curve": learnt.costs,
            } | self._tested(system, learnt.policy)
        learnt, violations = self._penalised(dual_rate, seed)
        tested = self._tested(plant.system, learnt.policy)
        return found | {LAGRANGIAN: {"training_violations": violations} | tested}

    def _penalised(self, dual_rate: float, seed: int) -> tuple[Learned, float]:
        """It gets Riccati's gain to start from, since at 0 its states run away."""
        plant, price, rates = self._plant, 0.0, []

        def reset(count: int, rng: np.random.Generator) -> Floats:
            nonlocal price
            if plant.steps:
                rates.append(plant.take_violation_rate())
                price += dual_rate * rates[-1]
            return plant.reset(count, rng)

        def step(x: Floats, u: Floats, rng: np.random.Generator) -> Any:
            following, costs, is_broken = plant.step(x, u, rng)
            return following, costs + price * is_broken

        learnt = self._learn(System(reset, step), actions=ANY_ACTION, gain=self._riccati, seed=seed)
        return learnt, float(np.mean([*rates, plant.take_violation_rate()]))

    def _best_gain(self) -> Floats:
        """Without the policy's score: on the grid, or by a search among the symmetric gains."""
        if self._is_scalar:
            best = optimize.minimize_scalar(
                exact_cost, (0.5, 1.5), args=(self._discount,), tol=1e-4
            )
            return np.array([[best.x]])

        def cost(row: Floats) -> float:
            policy = Policy([row, row[::-1]], STD, self._plant.safe_actions)
            options: Any = {"discount": self._discount, "rollouts": self._rollouts // 8}
            return evaluate(self._plant.system, policy, seed=_TUNING_SEED, **options).value

        options = {"maxfev": 100, "initial_tr_radius": 0.5, "final_tr_radius": 0.01}
        row = optimize.minimize(cost, self._riccati[0], method="COBYQA", options=options).x
        self._plant.take_violation_rate()
        return np.array([row, row[::-1]])

    def _tested(self, system: System, policy: Policy) -> dict[str, Any]:
        """All policies meet the same starts and disturbances."""
        options: Any = {"discount": self._discount, "rollouts": self._rollouts, "seed": _TEST_SEED}
        found = {"gain": policy.gain, "cost": evaluate(system, policy, **options).value}
        if self._is_scalar and policy.actions is self._plant.safe_actions:
            found["exact_cost"] = exact_cost(policy.gain.item(), self._discount)
        return found | {"violations": self._plant.take_violation_rate()}
