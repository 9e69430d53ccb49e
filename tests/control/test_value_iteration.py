from itertools import product

import gymnasium
import numpy as np
import pytest

from stanchion import ops
from stanchion.control import MDP, NotConvergedError
from stanchion.control.value_iteration import solve, solve_average
from stanchion.experiments._garnet import garnet

CHAIN = MDP.from_toolbox([[[0.9, 0.1], [0.2, 0.8]]], [1, 0])
WAIT = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]]
FOREST = MDP.from_toolbox([WAIT, [[1, 0, 0]] * 3], [[0, 0], [0, 1], [4, 2]])


def cycle(size):
    return MDP.from_toolbox([np.roll(np.eye(size), 1, 1)], np.eye(size)[0])


def test_a_chain_under_both_criteria():
    found = solve(CHAIN, discount=0.9)
    assert found.values == pytest.approx([280 / 37, 180 / 37], abs=5e-7)
    assert (*found.spans[:3], found.steps) == pytest.approx((1, 0.63, 0.3969, 36))
    assert (found.predicted_rate, found.observed_rate) == pytest.approx((0.63, 0.63))
    found = solve_average(CHAIN, damping=1)
    assert (found.gain, *found.values) == pytest.approx((2 / 3, 0, -10 / 3), abs=1e-5)
    assert (found.predicted_rate, found.steps) == pytest.approx((0.7, 40))


def test_cycles_need_damping_and_get_it():
    runs = [solve(cycle(2), discount=0.99, damping=damping) for damping in (1, 0.5, None)]
    assert [run.steps for run in runs] == [1833, 5, 37]
    assert runs[2].values == pytest.approx([50.251256, 49.748744], abs=1e-6)
    assert runs[2].observed_rate == pytest.approx(runs[2].predicted_rate, abs=1e-3)
    assert (solve_average(cycle(2)).gain, solve_average(cycle(2)).steps) == (0.5, 2)
    found = solve_average(cycle(10))
    assert (found.gain, found.predicted_rate) == pytest.approx((0.1, 0.9510565), abs=1e-6)
    assert (found.assumption.holds, found.assumption.is_periodic) == (True, True)
    with pytest.raises(NotConvergedError, match=r"still 1 apart.*lower damping") as caught:
        solve_average(cycle(2), damping=1, max_steps=100)
    assert (caught.value.solution.lower, caught.value.solution.upper) == (0, 1)


def test_a_chain_that_mixes_is_not_damped():
    found = solve(MDP(**garnet(1000, 4, 3, 0)), discount=0.99)
    assert (found.steps > 33, found.damping) == (True, 1)


def test_the_forest():
    found = solve(FOREST, discount=0.9)
    assert found.values == pytest.approx([26.244, 29.484, 33.484])
    assert (found.policy.tolist(), found.steps) == ([0, 0, 0], 4)
    assert (found.assumption.holds, found.assumption.is_periodic) == (True, False)
    assert solve_average(FOREST).gain == pytest.approx(3.24)
    assert solve(FOREST, discount=0).values.tolist() == [0, 1, 4]


@pytest.mark.parametrize(
    ("name", "value", "sweeps"),
    [
        ("FrozenLake-v1", 0.5420259320, 438),
        ("FrozenLake8x8-v1", 0.4146403618, 516),
        ("CliffWalking-v1", -12.2478977001, 15),
        ("Taxi-v4", 6.3274643149, 19),
    ],
)
def test_gymnasiums_tables(name, value, sweeps):
    env = gymnasium.make(name).unwrapped
    found = solve(MDP.from_gymnasium(env.P), discount=0.99)
    assert env.initial_state_distrib @ found.values[:-1] == pytest.approx(value, abs=6e-7)
    assert found.steps == sweeps
    assert len(found.assumption.tied_states) > 0


@pytest.mark.parametrize("seed", range(30))
def test_bounds_hold_at_any_sweep_against_all_policies(seed):
    rng = np.random.default_rng(seed)
    chances, rewards = rng.dirichlet(np.full(4, 0.3), (4, 3)), rng.normal(size=(4, 3))
    mdp, states = MDP.from_quantecon(chances, rewards), np.arange(4)

    def worth(policy, discount):
        chain, paid = chances[states, policy], rewards[states, policy]
        if discount == 1:
            return np.linalg.solve((np.eye(4) - chain + 1).T, np.ones(4)) @ paid
        return np.linalg.solve(np.eye(4) - discount * chain, paid)

    for discount, steps in product((0.95, 1), (1, 3, 100_000)):
        options = {"max_steps": steps, "damping": rng.uniform(0.3, 1)}
        try:
            found = (
                solve(mdp, discount=0.95, **options)
                if discount < 1
                else solve_average(mdp, **options)
            )
        except NotConvergedError as error:
            found = error.solution
        best = np.max([worth(policy, discount) for policy in product(range(3), repeat=4)], 0)
        assert (
            np.diff([found.lower, worth(found.policy, discount), best, found.upper], axis=0) > -1e-9
        ).all()
        assert (np.max(found.upper - found.lower) < 1e-6) == (steps > 3)


@pytest.mark.parametrize(("discount", "damping"), [(0.99, 1), (0.9, 0.5), (1, 0.5)])
def test_skipping_actions_changes_no_sweep(discount, damping):
    rows, values = garnet(700, 6, 4, 0), np.zeros(700)
    rows["transitions"].data *= rows["transitions"].data >= 0.25  # so that rows differ in length
    rows["transitions"] /= rows["transitions"].sum(1)[:, None]
    mdp = MDP(**rows)
    found = solve(mdp, discount=discount, damping=damping) if discount < 1 else solve_average(mdp)
    for span in found.spans:
        q = (mdp.rewards + discount * (mdp.transitions @ values)).reshape(700, 6)
        assert np.ptp(q.max(1) - values) == pytest.approx(span, abs=1e-12)
        values += damping * (q.max(1) - values)
    np.testing.assert_array_equal(found.policy, q.argmax(1))
    assert found.skipped > 0.6


def test_it_equals_quantecon_on_any_number_of_threads():
    from quantecon.markov import DiscreteDP

    rows, before, found = garnet(1000, 5, 4, 1), ops.get_num_threads(), []
    peer = DiscreteDP(rows["rewards"], rows["transitions"], 0.99, rows["states"], rows["actions"])
    for threads in (1, 3):
        ops.set_num_threads(threads)
        found.append(solve(MDP(**rows), discount=0.99))
    ops.set_num_threads(before)
    np.testing.assert_array_equal(found[0].values, found[1].values)
    np.testing.assert_allclose(found[0].values, peer.solve("policy_iteration").v, 0, 5e-7)


@pytest.mark.parametrize("damping", [1, 0.5])
def test_arnoldi_finds_the_rate_of_a_large_chain(damping):
    mdp = MDP(**garnet(500, 1, 3, 0))
    roots = np.linalg.eigvals(mdp.transitions.toarray())
    expected = np.sort(abs(1 - damping + damping * 0.99 * roots))[-2]
    found = solve(mdp, discount=0.99, damping=damping)
    assert found.predicted_rate == pytest.approx(expected, abs=0.003)
    assert found.observed_rate == pytest.approx(expected, abs=0.03)


def test_a_gain_that_depends_on_the_start_is_proved_early():
    split = [[1, 0, 0], [0, 1, 0], [0.5, 0.5, 0]]
    with pytest.raises(NotConvergedError, match=r"at least 2 from some.*at most 1 from") as caught:
        solve_average(MDP.from_toolbox([split], [1, 2, 0]))
    assert caught.value.solution.steps < 100
    found = solve_average(MDP.from_toolbox([split], [1, 1, 0]))
    assert (found.assumption.recurrent_classes, found.assumption.holds) == (2, False)


def test_a_costly_way_out_is_not_taken_for_a_trap():
    mdp = MDP.from_toolbox([np.eye(2), [[0, 1], [0, 1]]], [[1, -500], [2, 0]])
    assert solve_average(mdp).gain == pytest.approx(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"discount": 1}, "solve_average"),
        ({"discount": 1.5}, r"discount must be in \[0, 1\]"),
        ({"discount": 0.999, "tol": 1e-15}, "float64 cannot certify"),
        ({"discount": 0.9, "damping": 0}, "damping must be in"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        solve(CHAIN, **options)
