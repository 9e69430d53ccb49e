import gymnasium
import numpy as np
import pytest
from scipy import integrate, stats

from stanchion.control.safe_lqr import (
    Box,
    EmptyActionSetError,
    Policy,
    Polytope,
    System,
    evaluate,
    keep_inside,
    learn,
    riccati,
)
from stanchion.control.safe_lqr._learn import gradient
from stanchion.control.safe_lqr._rollouts import Runner
from stanchion.experiments.safe_lqr._grid import exact_cost
from stanchion.experiments.safe_lqr._plants import rooms, scalar

CART = [[1, 0.1], [0, 1]], [0.005, 0.1]
TRIANGLE = Polytope([[-1, 0], [0, -1], [1, 1]], [0, 0, 1])


def draws(actions, centre, std, count=20_000):
    policy = Policy(-np.eye(len(centre)), std, actions)
    return policy._draw(np.tile(centre, (count, 1)), np.random.default_rng(0))


@pytest.mark.parametrize(
    ("centre", "ends", "u", "expected"),
    [
        (0.5, (-1, 1), 0.2, (-0.4933831678, 0.1437271158, 0.0562728842, -0.3171785182)),
        (0.0, (40, 41), 40.01, (3.2894534805, 40.024968847, -0.0149688472, -1.1986538883)),
    ],
)
def test_the_density_its_mean_and_its_slopes(centre, ends, u, expected):
    def log_density(shift=0, log_std=0):
        return Policy([[-1]], np.exp(log_std), Box(*ends)).log_density([centre + shift], [u])

    actions, scores = draws(Box(*ends), [centre], 1, 1)
    slopes = [(log_density(*step) - log_density(*-step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    assert (log_density(), (actions - scores).item(), *slopes) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("ends", [(-1, 2), (-np.inf, np.inf), (-np.inf, -60), (40, 41), (3, 3.001)])
def test_samples_follow_scipys_truncated_normal(ends):
    actions, scores = draws(Box(*(1 + 2 * np.array(ends))), [1.0], 2)
    assert stats.kstest(actions[:, 0], stats.truncnorm(*ends, 1, 2).cdf).pvalue > 0.001
    assert actions - 4 * scores == pytest.approx(stats.truncnorm.mean(*ends, 1, 2))


def test_a_million_deviations_out_and_no_width_at_all():
    actions, scores = draws(Box([1e6, 0.3], [np.inf, 0.3]), [0.0, 0], 1)
    assert 1e6 * (actions[:, 0] - 1e6).mean() == pytest.approx(1, 0.03)
    assert abs(1e6 * scores[:, 0].mean()) < 0.03
    assert (set(actions[:, 1]), set(scores[:, 1])) == ({0.3}, {0})


@pytest.mark.parametrize("centre", [(0.3, 0.3), (1.2, 0.6), (9, 9), (-6, -3)])
def test_a_triangles_samples_and_scores_have_the_right_means(centre):
    std = np.array([0.2, 0.3])
    actions, scores = draws(TRIANGLE, np.array(centre, float), std, 4000)
    mode = Policy(-np.eye(2), std, TRIANGLE).mode(centre)

    def moment(power):
        def term(b, a):
            squares = (((np.array([[a, b], mode]) - centre) / std) ** 2).sum(1)
            return np.prod(np.power([a, b], power)) * np.exp((squares[1] - squares[0]) / 2)

        return integrate.dblquad(term, 0, 1, 0, lambda a: 1 - a, epsabs=1e-10, epsrel=1e-4)[0]

    expected = np.array([moment([1, 0]), moment([0, 1])]) / moment([0, 0])
    assert TRIANGLE.contains(actions).all()
    for found in (actions, actions - std**2 * scores):
        assert (abs(found.mean(0) - expected) < 4 * stats.sem(found)).all()


def test_a_far_corner_and_a_sliver_are_sampled():
    cube = Polytope(np.vstack([np.eye(6), -np.eye(6), -np.ones(6)]), [1] * 12 + [5])
    actions, scores = draws(cube, np.full(6, 6.0), 0.05, 500)
    depths = (1 - actions) / 0.05 * 100  # exponential, a hundred deviations out
    assert stats.kstest(depths.ravel(), "expon").pvalue > 0.001
    assert (abs(scores.mean(0)) < 4 * stats.sem(scores)).all()
    sliver = Polytope([[1, 1], [-1, -1]], [1e-6, 0])
    actions, _ = draws(sliver, np.array([1.0, 0]), 1, 500)
    assert sliver.contains(actions).all()
    assert stats.kstest(actions @ [1, -1], stats.norm(1, 2**0.5).cdf).pvalue > 0.001


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (1e-8, 1), (1e-8, 1e8), (1, 1e-8)])
def test_the_disturbances_margin_holds_in_any_unit(rows, size):
    sides, eye = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]]), np.eye(2)
    sets = {"states": Polytope(rows * sides, [rows * size] * 4)}
    sets["disturbances"] = Polytope(sides, [0.2 * size] * 4)
    safe = keep_inside(eye, eye, actions=Box(-size, size), **sets)
    assert safe(np.zeros((1, 2))).bound[0, -4:] / rows / size == pytest.approx(0.8)
    with pytest.raises(EmptyActionSetError):
        keep_inside(eye, eye, actions=Box(-0.1 * size, 0.1 * size), **sets)


def test_the_mode_is_the_nearest_safe_action():
    found = Policy(-np.eye(2), 1, TRIANGLE).mode([[0.2, 0.1], [2, 2], [-1e4, 0.5], [5, -1]])
    np.testing.assert_allclose(found, [[0.2, 0.1], [0.5, 0.5], [0, 0.5], [1, 0]], atol=1e-5)
    assert TRIANGLE.contains(found).all()
    assert Policy([[2]], 1, Box(-1, 1)).mode([3]).tolist() == [-1]


@pytest.mark.parametrize(
    "actions",
    [
        lambda x: Box(x, 1),
        lambda x: Box(np.where(x > 1, np.nan, 0), 1),
        lambda x: Polytope(TRIANGLE.matrix, np.c_[0 * x, 1.5 - x[:, 0]]),
        lambda x: Polytope([[1, 1], [0, 0]], 1 - x),
        lambda x: Polytope([[1, 1], [-1, -1]], np.c_[2 - x[:, 0], 0 * x[:, 0]]),
    ],
)
def test_a_state_without_an_action_is_named(actions):
    with pytest.raises(EmptyActionSetError, match=r"in state \[2.0, 3.0\]") as caught:
        Policy(np.eye(2), 1, actions).sample([[0, 0], [2, 3]], np.random.default_rng(0))
    assert caught.value.state.tolist() == [2, 3]


def test_riccati():
    for discount, expected in [(0.9, (1.738141, 0.671038)), (1, (1.773771, 0.703428))]:
        found = riccati(1.1, 1, 1, 1, discount=discount)
        assert (found.cost_matrix.item(), found.gain.item()) == pytest.approx(expected)
    assert riccati(*CART, np.eye(2), 1).gain[0] == pytest.approx([0.91707456, 1.63559619])
    with pytest.raises(ValueError, match="no gain stabilises"):
        riccati(2, 0, 1, 1)


def test_state_constraints_become_action_sets_if_they_can_be_kept():
    policy = Policy([[-1]], 1, scalar().safe_actions)
    assert policy.mode([[1], [0.1], [-0.6]])[:, 0] == pytest.approx([-0.3, 0.1, -0.14])
    sets = {"states": Box(-1, 1), "actions": Box(-1, 1), "disturbances": Box(0, 0)}
    with pytest.raises(EmptyActionSetError, match=r"state \[(-?1.0), \1\]"):
        keep_inside(*CART, **sets)
    with pytest.raises(ValueError, match="disturbances must be a bounded"):
        keep_inside(*CART, **sets | {"disturbances": Box(0, np.inf)})


@pytest.mark.parametrize(
    ("gain", "discount", "cost"),
    [(0.5, 0.9, 1.79666), (1.03572, 0.9, 1.56661), (0.5, 1, 0.13311), (1.02705, 1, 0.11047)],
)
def test_rollouts_and_the_grid_give_the_known_costs(gain, discount, cost):
    assert exact_cost(gain, discount) == pytest.approx(cost, abs=5e-5)
    found = evaluate(
        scalar().system, Policy([[gain]], 0.2, scalar().safe_actions), discount=discount
    )
    assert abs(found.value - cost) < found.high - found.low


@pytest.mark.parametrize(
    ("gain", "discount", "slope"), [(0, 0.9, -4.3615), (0.5, 0.9, -1.20172), (0.5, 1, -0.12471)]
)
def test_the_gradient_is_unbiased(gain, discount, slope):
    policy = Policy([[gain]], 0.2, scalar().safe_actions)
    runs = Runner(scalar().system, 0).run(policy, 8000, 125 if discount == 1 else 80)
    assert gradient(runs, discount)[0].item() == pytest.approx(slope, 0.04)


@pytest.mark.parametrize(("discount", "best"), [(0.9, 1.56661), (1, 0.11047)])
def test_learning_is_safe_and_reaches_the_best_gain(discount, best):
    plant = scalar()
    found = learn(plant.system, discount=discount, std=0.2, actions=plant.safe_actions, steps=40)
    assert exact_cost(found.policy.gain.item(), discount) < 1.005 * best
    assert (plant.steps > 300_000, plant.violations) == (True, 0)


def test_four_states_stay_inside_while_the_cost_falls():
    plant = rooms()
    found = learn(plant.system, discount=0.8, std=0.2, actions=plant.safe_actions, steps=25)
    assert found.costs[-5:].mean() < 0.8 * found.costs[0]
    assert (found.policy.gain.shape, plant.violations) == ((2, 4), 0)


def test_a_sudden_large_gradient_makes_no_leap():
    batches = []

    def reset(count, rng):
        batches.append(count)
        return np.ones((count, 1))

    system = System(reset, lambda x, u, _: (x, 100 ** len(batches) * u[:, 0]))
    found = learn(system, discount=0.5, std=0.1, actions=Box(-np.inf, np.inf), steps=5)
    assert np.diff(found.gains.ravel()) == pytest.approx(0.03 * np.array([1, 0.8, 0.6, 0.4]) ** 2)


def test_units_do_not_matter():
    plant, options = scalar(), {"discount": 0.7, "steps": 5}

    def step(x, u, rng):
        following, costs = plant.system.step(x / 1e4, u * 100, rng)
        return 1e4 * following, 1e-6 * costs

    system = System(lambda *given: 1e4 * plant.reset(*given), step)
    found = learn(system, std=0.002, actions=Box(-0.005, 0.005), **options).policy.gain
    plain = learn(plant.system, std=0.2, actions=Box(-0.5, 0.5), **options).policy.gain
    assert 1e6 * found == pytest.approx(plain)


class Drifter(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Box(-0.5, 0.5, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.has_ended = self.np_random.uniform(-1, 1, 1), False
        return self.x, {}

    def step(self, u):
        assert self.action_space.contains(u)
        assert not self.has_ended
        cost, self.x = (self.x**2 + u**2).item(), 0.9 * self.x + u
        self.has_ended = abs(self.x.item()) > 1.5
        return self.x, -cost, self.has_ended, False, {}


def test_it_learns_from_gymnasium_within_the_action_space():
    envs = [gymnasium.wrappers.TimeLimit(Drifter(), 8) for _ in range(24)]
    found = learn(envs, discount=0.8, std=0.1, steps=40, rollouts=60, rate=0.5, horizon=8)
    assert found.policy.gain == pytest.approx(riccati(0.9, 1, 1, 1, discount=0.8).gain, abs=0.15)
    one, many = (
        evaluate(e, found.policy, discount=0.8, rollouts=200, horizon=8) for e in (envs[0], envs)
    )
    assert one.low < many.value < one.high
    with pytest.raises(ValueError, match=r"after \d of 125"), pytest.warns(match="time limit"):
        learn(envs, discount=1, std=0.1)


def test_the_action_space_holds_beside_other_constraints():
    options = {"discount": 0.5, "std": 1, "steps": 2, "rollouts": 8}
    policy = learn(Drifter(), actions=lambda x: Box(-1 - 0.9 * x, 1 - 0.9 * x), **options).policy
    actions = policy.sample(np.ones((500, 1)), np.random.default_rng(0))
    assert (actions.min(), actions.max()) == pytest.approx((-0.5, 0.1), abs=0.02)
    with pytest.raises(ValueError, match="must lie in Box"):
        evaluate(Drifter(), Policy([[0]], 1, Box(1, 2)), discount=0.5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"actions": None}, ValueError, "actions must be given"),
        ({"actions": lambda x: Box(-1, 1 + 0 * x[:, 0])}, ValueError, "a row for each state"),
        ({"std": 0}, ValueError, "positive numbers"),
        ({"gain": np.zeros((1, 3))}, ValueError, "a state must have 3 entries"),
        ({"system": System(scalar().reset, lambda x, u, _: (x, 0))}, ValueError, "the costs must"),
        (
            {"system": System(scalar().reset, lambda x, u, _: (x, np.nan * x[:, 0]))},
            FloatingPointError,
            "from state",
        ),
        ({"system": gymnasium.make("CartPole-v1")}, TypeError, "must be continuous"),
        ({"system": gymnasium.make_vec("Pendulum-v1", 2)}, TypeError, "a list of its envs"),
    ],
)
def test_bad_input_is_named(change, error, message):
    options = {"system": scalar().system, "discount": 0.9, "std": 0.2, "actions": Box(-1, 1)}
    with pytest.raises(error, match=message):
        learn(**options | change)
