"""Two unstable linear systems with constraints, whose every step is checked against them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stanchion._arrays import Floats
from stanchion.control.safe_lqr import Box, Polytope, System, keep_inside

STD = 0.2
ANY_ACTION = Box(-np.inf, np.inf)


@dataclass
class Plant:
    """Costs |x|² + |u|². It starts anywhere in |x| ≤ 1, where it must stay."""

    a: Floats
    b: Floats
    noise: Floats  # uniform, up to this size
    inputs: Box | Polytope
    steps: int = 0
    violations: int = 0

    @cached_property
    def safe_actions(self) -> Any:
        noise = Box(-self.noise, self.noise)
        return keep_inside(
            self.a, self.b, states=Box(-1, 1), actions=self.inputs, disturbances=noise
        )

    @property
    def system(self) -> System:
        return System(self.reset, lambda *given: self.step(*given)[:2])

    def reset(self, count: int, rng: np.random.Generator) -> Floats:
        return rng.uniform(-1, 1, (count, len(self.a)))

    def step(self, x: Floats, u: Floats, rng: np.random.Generator) -> tuple[Floats, Floats, Any]:
        """The next states, the costs, and which steps broke a constraint."""
        following = x @ self.a.T + u @ self.b.T + self.noise * rng.uniform(-1, 1, x.shape)
        is_broken = ~(self.inputs.contains(u) & (abs(following) <= 1).all(1))
        self.steps, self.violations = self.steps + len(x), self.violations + int(is_broken.sum())
        return following, (x * x).sum(1) + (u * u).sum(1), is_broken

    def take_violation_rate(self) -> float:
        rate, self.steps, self.violations = self.violations / self.steps, 0, 0
        return rate


def scalar() -> Plant:
    return Plant(np.array([[1.1]]), np.array([[1.0]]), np.array([0.2]), Box(-0.5, 0.5))


def rooms() -> Plant:
    """Four rooms in a row. Each end has a heater that also warms the other; they share a supply."""
    a = [[1, 0.1, 0, 0], [0.15, 0.75, 0.05, 0], [0, 0.05, 0.75, 0.15], [0, 0, 0.1, 1]]
    sides = np.array([[1, 0], [0, 1], [1, 1]])
    return Plant(
        np.array(a),
        np.array([[1, 0.3], [0, 0], [0, 0], [0.3, 1]]),
        np.array([0.1, 0.04, 0.04, 0.1]),
        Polytope(np.vstack([sides, -sides]), [0.4, 0.4, 0.5] * 2),
    )


PLANTS = {"scalar": scalar, "four states": rooms}
