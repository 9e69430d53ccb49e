from itertools import combinations, product

import gymnasium
import numpy as np
import pytest
from scipy import optimize

from stanchion.control import MDP, NotConvergedError
from stanchion.control.robust_mdp import (
    Finite,
    L1Ball,
    Problem,
    Rectangular,
    branch_and_bound,
    counterexample,
    descend,
    diagnose,
    evaluate,
    from_3sat,
    stationarity_gap,
    value_iteration,
)
from stanchion.control.robust_mdp._descent import project
from stanchion.control.value_iteration import solve
from stanchion.experiments._garnet import garnet

WAIT = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]]
FOREST = MDP.from_toolbox([WAIT, [[1, 0, 0]] * 3], [[0, 0], [0, 1], [4, 2]])
COIN = [MDP.from_quantecon([[[1], [1]]], [rewards]) for rewards in ([-1, 0], [0, -0.5])]
CLAUSES = [(a, 2 * b, 3 * c) for a, b, c in product((1, -1), repeat=3)]


def policy_of(*firsts):
    return np.column_stack([firsts, 1 - np.array(firsts)])


def random_models(seed, states=2, actions=2):
    rng = np.random.default_rng(seed)
    cubes = rng.dirichlet(np.full(states, 0.3), (2, states, actions))
    return cubes, rng.normal(size=(2, states, actions))


def listed(cubes, rewards):
    return [*map(MDP.from_quantecon, cubes, rewards)]


def every_mix(cubes, rewards, by):
    s, a = np.indices((2, 2))
    picks = [np.reshape(k, (2, -1)) for k in product((0, 1), repeat=4 if by == "pair" else 2)]
    return [MDP.from_quantecon(cubes[k, s, a], rewards[k, s, a]) for k in picks]


@pytest.mark.parametrize(
    ("x", "cost"),
    [
        ((0, 0), 0.505),
        ((1, 1), 0.1),
        ((0.01, 0), 0.577032740),
        ((0.5, 0.5), 1.435703480),
        ((0.2, 0.6), 2.263583575),
    ],
)
def test_the_counterexamples_costs(x, cost):
    assert evaluate(counterexample(), policy_of(*x, 1)).value == pytest.approx(-cost, abs=1e-9)


def test_descent_is_trapped_where_branch_and_bound_is_not():
    problem, trap = counterexample(), [1, 1, 1]
    found = evaluate(problem, trap)
    assert (found.gradient @ [-1, 1])[:2] == pytest.approx([7.32645, -0.405])
    np.testing.assert_allclose(-found.q, [[0.81, 0], [0, 0.9], [1, 1]], atol=1e-12)
    assert stationarity_gap(problem, trap) == pytest.approx(0, abs=1e-9)
    assert descend(problem, policy=trap, rate=0.01).value == pytest.approx(-0.505)
    assert descend(problem, policy=trap, steps=50, rate=0.01, restarts=5).value == pytest.approx(
        -0.1
    )
    best = branch_and_bound(problem)
    assert (best.value, best.upper) == pytest.approx((-0.1, -0.1), abs=1e-3)


def test_the_projection():
    layout = MDP.from_quantecon([[[1, 0]] * 3] * 2, [[0, 0, 0], [0, -np.inf, 0]])
    found = project(layout, np.array([0.9, 0.5, -0.2, 1e18, 3]))
    assert found == pytest.approx([0.7, 0.3, 0, 1, 0])


def test_the_best_policy_may_be_random():
    finite = Problem(Finite(COIN), discount=0.9)
    by_state = Problem(Rectangular(COIN, by="state"), discount=0.9)
    for found in (branch_and_bound(finite), value_iteration(by_state)):
        assert (found.policy[0, 0], found.value, found.upper) == pytest.approx(
            (1 / 3, -10 / 3, -10 / 3)
        )
    assert descend(finite).value == pytest.approx(-10 / 3, abs=0.01)
    assert value_iteration(Problem(Rectangular(COIN), discount=0.9)).value == pytest.approx(-5)


def test_the_forest_in_an_l1_ball():
    problem = Problem(L1Ball(FOREST, radius=0.2), discount=0.9)
    found = evaluate(problem, value_iteration(problem).policy)
    assert found.values == pytest.approx([20.736, 23.616, 27.616])
    assert descend(problem, steps=50).value == pytest.approx(found.value)


@pytest.mark.parametrize("keep_support", [False, True])
@pytest.mark.parametrize("radius", [0.3, 2])
def test_the_worst_rows_equal_a_linear_programs(keep_support, radius):
    mdp, eye = MDP(**garnet(6, 2, 3, 0)), np.eye(6)
    problem = Problem(L1Ball(mdp, radius=radius, keep_support=keep_support), discount=0.9)
    found = evaluate(problem, np.full((6, 2), 0.5))
    for row, mean in zip(
        mdp.transitions.toarray(), found.model.transitions @ found.values, strict=True
    ):
        best = optimize.linprog(
            [*found.values, *np.zeros(6)],
            np.block([[eye, -eye], [-eye, -eye], [np.zeros(6), np.ones(6)]]),
            [*row, *-row, radius],
            [[1] * 6 + [0] * 6],
            [1],
            [(0, 1 if p or not keep_support else 0) for p in row] + [(0, 2)] * 6,
        )
        assert mean == pytest.approx(best.fun)
    np.testing.assert_allclose(found.q.mean(1), found.values)


@pytest.mark.parametrize("name", ["CliffWalking-v1", "Taxi-v4"])
def test_an_episode_stays_ended_and_no_radius_is_the_plain_problem(name):
    mdp = MDP.from_gymnasium(gymnasium.make(name).unwrapped.P)
    plain, robust = (Problem(L1Ball(mdp, radius=r), discount=0.9, start=36) for r in (0, 0.1))
    assert value_iteration(plain).value == pytest.approx(solve(mdp, discount=0.9).values[36])
    assert evaluate(robust, value_iteration(robust).policy).values[-1] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("is_cycle", [False, True])
def test_large_chains_are_solved_sparsely(is_cycle):
    rows = garnet(1000, 1, 3, 0)
    if is_cycle:
        rows["transitions"] = np.roll(np.eye(1000), 1, 1)
    mdp = MDP(**rows)
    found = evaluate(Problem(Finite([mdp]), discount=0.999), np.zeros(1000))
    expected = np.linalg.solve(np.eye(1000) - 0.999 * mdp.transitions.toarray(), mdp.rewards)
    np.testing.assert_allclose(found.values, expected, 1e-9)


@pytest.mark.parametrize("by", ["pair", "state"])
@pytest.mark.parametrize("seed", range(4))
def test_a_rectangular_set_equals_the_list_of_its_members(by, seed):
    arrays = random_models(seed)
    compact = Problem(Rectangular(listed(*arrays), by=by), discount=0.8)
    spelt_out = Problem(Finite(every_mix(*arrays, by)), discount=0.8)
    grid = [policy_of(*x) for x in product(np.linspace(0, 1, 7), repeat=2)]
    values = [evaluate(spelt_out, policy).value for policy in grid]
    assert [evaluate(compact, policy).value for policy in grid] == pytest.approx(values)
    best = value_iteration(compact)
    assert max(values) - 1e-6 <= best.value <= best.upper <= best.value + 1e-6
    if by == "pair":
        assert value_iteration(spelt_out).value == pytest.approx(best.value)
        assert diagnose(spelt_out).verdict == "guaranteed"


@pytest.mark.parametrize("seed", range(6))
def test_branch_and_bound_brackets_a_grid(seed):
    cubes, rewards = random_models(seed, actions=3)
    problem = Problem(Finite(listed(cubes, rewards)), discount=0.7)
    simplex = np.array([x for x in product(range(21), repeat=3) if sum(x) == 20]) / 20
    policies = np.array([*product(simplex, repeat=2)])
    systems = np.eye(2) - 0.7 * np.einsum("psa,ksat->pkst", policies, cubes)
    paid = np.einsum("psa,ksa->pks", policies, rewards)[..., None]
    best = np.linalg.solve(systems, paid).mean((2, 3)).min(1).max()
    found = branch_and_bound(problem, tol=0.02)
    assert best - 1e-9 <= found.upper <= found.value + 0.02
    assert evaluate(problem, found.policy).value == pytest.approx(found.value)


def test_the_gradient_is_the_values_slope():
    problem = Problem(L1Ball(FOREST, radius=0.1), discount=0.9)
    first, moved = (evaluate(problem, policy_of(0.3, x, 0.6)) for x in (0.5, 0.5 + 1e-6))
    assert (moved.value - first.value) / 1e-6 == pytest.approx(first.gradient[1] @ [1, -1], 1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_a_guarantee_bounds_the_distance_to_the_optimum(seed):
    cubes, rewards = random_models(seed)
    problem = Problem(Finite(listed(cubes[[0, 0]], rewards)), discount=0.8, start=[0.2, 0.8])
    found, best = diagnose(problem), branch_and_bound(problem, tol=1e-7)
    assert (found.verdict, found.dominance) == ("guaranteed", pytest.approx(25))
    assert stationarity_gap(problem, best.policy, tol=1e-7) == pytest.approx(0, abs=1e-6)
    for x in product((0, 0.4, 1), repeat=2):
        shortfall = best.value - evaluate(problem, policy_of(*x)).value
        assert -1e-9 <= shortfall <= 25 * stationarity_gap(problem, policy_of(*x)) + 1e-9


def test_a_witness_has_two_worst_models():
    by_state = Problem(Rectangular(listed(*random_models(0)), by="state"), discount=0.9)
    for problem in (counterexample(), by_state):
        found = diagnose(problem)
        first, second = found.worst_cases
        for case in found.worst_cases:
            alone = Problem(Finite([case.model]), discount=0.9, start=problem.start)
            worst = evaluate(problem, found.witness).value
            assert evaluate(alone, found.witness).value == pytest.approx(worst)
        assert abs(first.q - second.q).max() > 0.01
        assert abs(first.model.transitions - second.model.transitions).max() > 0.01


def test_the_added_end_is_no_start_and_needs_none():
    mdp = MDP.from_gymnasium(gymnasium.make("FrozenLake-v1").unwrapped.P)
    for start in (None, np.full(16, 1 / 16)):
        problem = Problem(L1Ball(mdp, radius=0.1), discount=0.9, start=start)
        assert (problem.start[-1], diagnose(problem).dominance) == pytest.approx((0, 160))


def test_tiny_and_huge_rewards():
    tiny, huge = (
        [MDP.from_quantecon([[[1], [1]]], [r]) for r in k * np.eye(2)] for k in (1e-10, 1e9)
    )
    gap = stationarity_gap(Problem(Finite(tiny), discount=0.9), policy_of(0.9))
    assert 1e10 * gap == pytest.approx(9)
    with pytest.raises(ValueError, match="float64 cannot certify"):
        value_iteration(Problem(Rectangular(huge, by="state"), discount=0.99))


def test_what_is_not_proved_is_unknown():
    cubes, rewards = random_models(0)
    always_worse = Finite(listed(cubes, [rewards[0], rewards[1] + 100]))
    assert diagnose(Problem(always_worse, discount=0.9)).verdict == "unknown"
    found = diagnose(Problem(L1Ball(FOREST, radius=0.1), discount=0.9, start=0))
    assert (found.verdict, "state 1 is never the start" in found.reason) == ("unknown", True)


@pytest.mark.parametrize(("reduction", "gap"), [("transitions", 3.645), ("rewards", 4.05)])
def test_reductions_agree_with_truth_tables(reduction, gap):
    formulas = [CLAUSES, CLAUSES[1:], CLAUSES[:1], [*CLAUSES[:4], (-1, 2, 4), (-1, -2, 4)]]
    for clauses in formulas + [*combinations(CLAUSES, 3)][::14]:
        problem, count = from_3sat(clauses, reduction=reduction), np.abs(clauses).max()
        for truths in product((0, 1), repeat=count):
            is_true = np.array(truths)[np.abs(clauses) - 1] == (np.array(clauses) > 0)
            actions = [*truths, *is_true.argmax(1)]
            value = evaluate(problem, actions + [0] * (problem.shape[0] - len(actions))).value
            assert value == pytest.approx(0 if is_true.any(1).all() else -2 * gap, abs=1e-9)
    problem = from_3sat(CLAUSES, reduction=reduction)
    undecided = np.tile([1.0, 0, 0], (problem.shape[0], 1))
    undecided[:3] = 0.5, 0.5, 0
    assert evaluate(problem, undecided).value == pytest.approx(-gap)


@pytest.mark.parametrize("reduction", ["transitions", "rewards"])
def test_branch_and_bound_finds_the_only_assignment(reduction):
    found = branch_and_bound(from_3sat(CLAUSES[1:], reduction=reduction), tol=0.1, max_steps=2000)
    assert found.policy[:3].argmax(1).tolist() == [0, 0, 0]


def test_running_out_of_steps_raises_with_bounds_that_hold():
    with pytest.raises(NotConvergedError, match="the optimum lies from") as caught:
        branch_and_bound(from_3sat(CLAUSES), max_steps=5)
    assert caught.value.solution.value - 1e-9 <= -3.645 <= caught.value.solution.upper
    with pytest.raises(NotConvergedError, match="after 1 sweeps") as caught:
        value_iteration(Problem(L1Ball(FOREST, radius=0.2), discount=0.9, start=0), max_steps=1)
    assert caught.value.solution.value <= 20.736 <= caught.value.solution.upper


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: value_iteration(counterexample()), "needs a rectangular set"),
        (lambda: branch_and_bound(Problem(Rectangular(COIN), discount=0.9)), "needs a Finite"),
        (lambda: Finite([FOREST, COIN[0]]), "but 1 differs"),
        (lambda: Problem(Finite(COIN), discount=0.9, start=[2]), "a sum of 2"),
        (lambda: evaluate(counterexample(), [0, 2, 0]), "got 2 in state 1"),
        (lambda: evaluate(counterexample(), policy_of(0, 1, 1.5)), "in state 2"),
        (lambda: from_3sat([(1, -1, 2)]), "three variables"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
