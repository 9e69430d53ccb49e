from itertools import product

import gymnasium
import numpy as np
import pytest
from quantecon.markov import DiscreteDP, backward_induction
from scipy import optimize, sparse

from stanchion.control import MDP, NotConvergedError
from stanchion.control.value_iteration import solve


def world(name):
    return MDP.from_gymnasium(gymnasium.make(name).unwrapped.P)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1"])
def test_episodes_equal_the_linear_program(name):
    mdp = world(name)
    found, size = solve(mdp, discount=1), mdp.shape[0]
    bounds = [(0 if "Lake" in name else None, None)] * (size - 1) + [(0, 0)]
    gaps = mdp.transitions - sparse.eye_array(size, format="csr")[mdp.states]
    best = optimize.linprog(np.ones(size), gaps, -mdp.rewards, bounds=bounds).x
    assert (found.lower - 1e-7 <= best).all()
    assert (best <= found.upper + 1e-7).all()
    # Many actions tie on the lake, and some of those never arrive.
    rows = np.flatnonzero(mdp.actions == found.policy[mdp.states])
    earned = np.zeros(size)
    for _ in range(30_000 if "8x8" in name else 2000):
        earned = mdp.rewards[rows] + mdp.transitions[rows] @ earned
    np.testing.assert_allclose(earned, best, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_mixed_rewards_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    steps = np.zeros((3, 5, 5))
    steps[:, :, 4], rewards = 1, np.zeros((5, 3))
    steps[0, :4], rewards[:4, 0] = rng.dirichlet(np.ones(5), 4), rng.normal(size=4)
    steps[1, :4], rewards[:4, 1] = np.eye(5)[rng.integers(4, size=4)], -rng.integers(2, size=4)
    rewards[:4, 2] = rng.normal(size=4) - 1
    totals = []
    for policy in product(range(3), repeat=4):
        chosen = ([*policy, 0], range(5))
        totals.append(np.linalg.solve(np.eye(5) - (1 - 1e-9) * steps[chosen], rewards.T[chosen]))
    found = solve(MDP.from_toolbox(steps, rewards), discount=1)
    np.testing.assert_allclose(found.values, np.max(totals, 0), atol=1e-4)


def test_a_large_model_with_a_leak_equals_a_discount():
    rng, size = np.random.default_rng(0), 3000
    rows, columns = np.arange(2 * size).repeat(4), rng.integers(size, size=8 * size)
    moves = sparse.csr_array((np.full(8 * size, 0.25), (rows, columns)), (2 * size, size))
    rewards, pairs = rng.normal(size=2 * size), np.divmod(np.arange(2 * size + 1), 2)
    leaky = sparse.block_array(
        [[0.9 * moves, np.full((2 * size, 1), 0.1)], [None, np.ones((1, 1))]]
    )
    ended = MDP(leaky, [*rewards, 0], states=pairs[0], actions=pairs[1])
    plain = MDP(moves, rewards, states=pairs[0][:-1], actions=pairs[1][:-1])
    np.testing.assert_allclose(
        solve(ended, discount=1).values[:-1], solve(plain, discount=0.9).values, atol=1e-6
    )


@pytest.mark.parametrize("discount", [1, 0.9])
@pytest.mark.filterwarnings("ignore:infinite horizon")
def test_a_horizon_equals_quantecon(discount):
    rng = np.random.default_rng(0)
    steps, rewards = rng.dirichlet(np.full(6, 0.2), (6, 3)), rng.normal(size=(6, 3))
    values, policies = backward_induction(DiscreteDP(rewards, steps, discount), 7)
    found = solve(MDP.from_quantecon(steps, rewards), discount=discount, horizon=7)
    np.testing.assert_allclose(found.values, values[0])
    assert np.array_equal(found.policy, policies)


def test_totals_without_a_bound_are_refused():
    stay, leave = np.eye(2), [[0, 1], [0, 1]]
    with pytest.raises(ValueError, match="from state 0, a loop earns"):
        solve(MDP.from_toolbox([stay, leave], [[1, 0], [0, 0]]), discount=1)
    with pytest.raises(ValueError, match="from state 0 none can"):
        solve(MDP.from_toolbox([stay], [-1, 0]), discount=1)
    with pytest.raises(NotConvergedError) as failure:
        solve(world("FrozenLake-v1"), discount=1, max_steps=1)
    assert failure.value.solution.lower[0] <= 14 / 17 <= failure.value.solution.upper[0]
