"""Policy gradient, from the costs of rollouts alone."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import signal

from stanchion._arrays import Floats
from stanchion._options import check_integer, check_number
from stanchion.common.progress import track
from stanchion.common.statistics import Estimate, mean_of_runs
from stanchion.control.safe_lqr._policy import Policy
from stanchion.control.safe_lqr._rollouts import Rollouts, Runner
from stanchion.control.safe_lqr._sets import Actions, Box, within

_LAST_WEIGHT = 0.002  # of a discounted rollout's last cost
_AVERAGE_HORIZON, _BURN_IN, _WINDOW = 125, 0.32, 0.2  # the last two are shares of the horizon
_ALL_STEPS = (0, 1), (0, 1)  # the axes of time and of the rollouts
_MEMORY = 0.8  # of the gradients' running size


@dataclass(frozen=True, eq=False)
class Learned:
    policy: Policy  # with the mean gain of the last half of the updates
    costs: Floats = field(repr=False)  # of each update's rollouts
    gains: Floats = field(repr=False)  # before each update


def learn(
    system: Any,
    *,
    discount: float,
    std: Any,
    actions: Actions | None = None,
    gain: Any = None,
    steps: int = 100,
    rollouts: int = 128,
    horizon: int | None = None,
    rate: float = 0.3,
    seed: int = 0,
    progress: bool = False,
) -> Learned:
    """Minimises the cost over the gain. Every action on the way lies in `actions`.

    Args:
        system: A `System`; or a Gymnasium environment, or a list of them to run side by side.
        discount: 1 minimises the cost per step in the long run.
        std, actions: As in `Policy`. An environment's action space holds as well.
        gain: The first one. By default 0, with as many inputs as `actions` or `std` has.
        horizon: A rollout's steps: by default until the discount has fallen to 0.002, or 125. Of
            an undiscounted one, a fifth must be enough for the system to forget an action.
        rate: The farthest that an update moves the policy's centre, in units of `std`.
    """
    runner, length = Runner(system, check_integer("seed", seed, 0)), _horizon(discount, horizon)
    check_integer("rollouts", rollouts, 4)
    check_number("rate", rate, "(0, inf)")
    policy, size = _first_policy(runner, gain, std, actions), 0.0
    costs, gains = np.empty(check_integer("steps", steps, 1)), np.empty((steps, *policy.gain.shape))
    for step in track(range(steps), "Learning", total=steps, unit="step", progress=progress):
        runs = runner.run(policy, rollouts, length)
        costs[step], gains[step] = _totals(runs, discount).mean(), policy.gain
        slope, moments = gradient(runs, discount)
        # Whitened by the states' second moments and by std, so that no unit matters.
        units = np.sqrt(moments.diagonal()) + (moments.diagonal() == 0)
        inverse = np.linalg.pinv(moments / units / units[:, None], 1e-10, hermitian=True)
        direction = policy.std[:, None] ** 2 * (slope / units) @ inverse / units
        if not np.isfinite(norm := np.sqrt(abs(np.sum(direction * slope)))):
            raise FloatingPointError("the costs overflowed; start from a gain that is stable")
        size = _MEMORY * size + (1 - _MEMORY) * norm if step else norm
        stride = rate * (1 - step / steps) ** 2 / (max(size, norm) or 1)  # one leap can destabilise
        policy = replace(policy, gain=policy.gain - stride * direction)
    return Learned(replace(policy, gain=gains[steps // 2 :].mean(0)), costs, gains)


def evaluate(
    system: Any,
    policy: Policy,
    *,
    discount: float,
    rollouts: int = 1000,
    horizon: int | None = None,
    seed: int = 0,
) -> Estimate:
    """The cost that `learn` minimises, with its 95% interval."""
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy, got {type(policy).__name__}")
    runner, length = Runner(system, check_integer("seed", seed, 0)), _horizon(discount, horizon)
    firsts = range(0, check_integer("rollouts", rollouts, 2), 1024)
    batches = (runner.run(policy, min(1024, rollouts - first), length) for first in firsts)
    return mean_of_runs(np.concatenate([_totals(runs, discount) for runs in batches]))


def gradient(runs: Rollouts, discount: float) -> tuple[Floats, Floats]:
    """The cost's slope in the gain, and the second moments of the states at which it is taken."""
    length = len(runs.costs)
    to_go = signal.lfilter([1], [1, -discount], runs.costs[::-1], axis=0)[::-1]
    if discount < 1:
        times, weights = np.arange(length), discount ** np.arange(length)
    else:
        window = round(_WINDOW * length)
        times = np.arange(round(_BURN_IN * length), length - window)
        to_go, weights = to_go[:-window] - to_go[window:], np.full(len(times), 1 / len(times))
    states, to_go = runs.states[times], to_go[times]
    weights = weights[:, None] * runs.is_running[times] / runs.costs.shape[1]
    advantages = weights * (to_go - _baseline(states, to_go, weights))
    slope = -np.tensordot(runs.scores[times] * advantages[..., None], states, _ALL_STEPS)
    return slope, np.tensordot(states * weights[..., None], states, _ALL_STEPS) / weights.sum()


def _baseline(states: Floats, to_go: Floats, weights: Floats) -> Floats:
    """Quadratic in the state. Each half of the rollouts is fitted on the other, against bias."""
    first, second = np.triu_indices(states.shape[-1])
    times = np.broadcast_to(np.linspace(0, 1, len(states))[:, None], to_go.shape)
    features = np.dstack([times**0, times, states, states[..., first] * states[..., second]])
    features /= abs(features).max((0, 1)).clip(1e-300)
    found = np.empty_like(to_go)
    for half in (0, 1):
        known = np.s_[:, 1 - half :: 2]
        weighted = features[known] * weights[known][..., None]
        gram, moments = (np.tensordot(weighted, a[known], _ALL_STEPS) for a in (features, to_go))
        found[:, half::2] = features[:, half::2] @ np.linalg.lstsq(gram, moments, 1e-10)[0]
    return found


def _totals(runs: Rollouts, discount: float) -> Floats:
    if discount < 1:
        return np.asarray(discount ** np.arange(len(runs.costs)) @ runs.costs)
    if not runs.is_running.all():
        steps = f"{runs.is_running.sum(0).min()} of {len(runs.costs)} steps"
        raise ValueError(f"an episode ended after {steps}; lower horizon, or use a discount")
    return np.asarray(runs.costs[round(_BURN_IN * len(runs.costs)) :].mean(0))


def _horizon(discount: float, horizon: int | None) -> int:
    is_average = check_number("discount", discount, "(0, 1]") == 1
    if horizon is None:
        return _AVERAGE_HORIZON if is_average else math.ceil(math.log(_LAST_WEIGHT, discount))
    return check_integer("horizon", horizon, 5 if is_average else 1)


def _first_policy(runner: Runner, gain: Any, std: Any, actions: Actions | None) -> Policy:
    own = runner.own_actions()
    if own and actions:
        actions = partial(within, own, actions)
    if (actions := actions or own) is None:
        raise ValueError("actions must be given for a System; Box(-inf, inf) allows all")
    if gain is None:
        states = runner.first_states(1)
        region = own or (actions(states) if callable(actions) else actions)
        part: Any = region.low if isinstance(region, Box) else getattr(region, "matrix", [0])
        gain = np.zeros((max((*np.shape(part)[-1:], np.size(std))), states.shape[1]))
    return Policy(gain, std, actions)
