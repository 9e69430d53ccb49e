import tracemalloc

import gymnasium
import numpy as np
import pytest
from scipy import sparse

from stanchion.control import MDP

rng = np.random.default_rng(0)
P = rng.dirichlet(np.ones(3), (3, 3))  # action, state, successor: only the layout tells them apart
PAID = rng.normal(size=(3, 3, 3))
R = (P * PAID).sum(2).T
ROWS, (S, A) = P.swapaxes(0, 1).reshape(9, 3), np.indices((3, 3)).reshape(2, 9)
MIXED = rng.permutation(9)
TABLE = {
    s: {a: [(P[a, s, t] / 2, t, PAID[a, s, t], False) for t in range(3)] * 2 for a in range(3)}
    for s in (2, 0, 1)
}


@pytest.mark.parametrize(
    "make",
    [
        lambda: MDP.from_toolbox(P, R),
        lambda: MDP.from_toolbox(P.tolist(), PAID.tolist()),
        lambda: MDP.from_toolbox(P.astype(np.float32), sparse.csr_array(R)),
        lambda: MDP.from_toolbox([*map(sparse.csr_matrix, P)], [*map(sparse.coo_array, PAID)]),
        lambda: MDP.from_quantecon(P.swapaxes(0, 1), R),
        lambda: MDP.from_quantecon(
            sparse.lil_matrix(ROWS[MIXED]), R.ravel()[MIXED], s_indices=S[MIXED], a_indices=A[MIXED]
        ),
        lambda: MDP.from_gymnasium(TABLE),
    ],
)
def test_every_layout_gives_the_same_rows(make):
    mdp = make()
    np.testing.assert_allclose(mdp.transitions.toarray(), ROWS, atol=1e-7)
    np.testing.assert_allclose(mdp.transitions.sum(1), 1, atol=1e-15, rtol=0)
    np.testing.assert_allclose(mdp.rewards, R.ravel())
    assert (mdp.states.tolist(), mdp.actions.tolist(), mdp.end) == (S.tolist(), A.tolist(), None)


def test_unavailable_actions_are_dropped_unread():
    cube, rewards = P.swapaxes(0, 1).copy(), R.copy()
    cube[1, 0], rewards[1, 0] = np.nan, -np.inf
    assert MDP.from_quantecon(cube, rewards).actions.tolist() == [0, 1, 2, 1, 2, 0, 1, 2]


def test_only_possible_steps_are_paid():
    paid = np.array([[[1, -np.inf], [np.nan, 2]], [[-np.inf, -np.inf], [0, 3]]])
    assert MDP.from_toolbox([np.eye(2)] * 2, paid).rewards.tolist() == [1, 2, 3]


def test_it_holds_a_read_only_copy():
    matrix = sparse.csr_array(ROWS * (1 + 1e-7))
    mdp = MDP(matrix, R.ravel(), states=S, actions=A)
    np.testing.assert_array_equal(matrix.toarray(), ROWS * (1 + 1e-7))
    with pytest.raises(ValueError, match="read-only"):
        mdp.transitions.indices[0] = 99


def test_a_terminating_step_leads_to_an_added_state():
    mdp = MDP.from_gymnasium(gymnasium.make("CliffWalking-v1").unwrapped.P)
    assert (mdp.shape, mdp.end) == ((49, 4), 48)
    assert mdp.transitions[[35 * 4 + 2, 48 * 4]].indices.tolist() == [48, 48]


def test_sparse_input_stays_sparse():
    step = sparse.eye_array(100_000, format="csr")
    tracemalloc.start()
    MDP.from_toolbox([step, step], [step, step])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40e6


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MDP.from_toolbox(changed(P, (2, 1), 0.3), R), "got 0.9 at state 1, action 2"),
        (lambda: MDP.from_toolbox(changed(P, (2, 1), 0), R), "got 0 at state 1, action 2"),
        (
            lambda: MDP.from_toolbox(changed(P, (2, 1), [1.5, -0.5, 0]), R),
            "-0.5 from state 1, action 2 to state 1",
        ),
        (lambda: MDP.from_toolbox(changed(P, (0, 0, 0), np.nan), R), "got nan from state 0"),
        (lambda: MDP.from_toolbox(P, changed(R, (1, 2), np.inf)), "inf at state 1, action 2"),
        (lambda: MDP.from_toolbox(P, changed(R, 1, -np.inf)), "state 1 has none"),
        (lambda: MDP.from_toolbox(P[:, :2], R), "from_quantecon takes"),
        (lambda: MDP.from_toolbox(P[:2], R[:2]), r"rewards must have shape \(3, 2\)"),
        (lambda: MDP.from_quantecon(ROWS, R), "come with s_indices"),
        (lambda: MDP(ROWS, R.ravel(), states=S, actions=0 * A), "state 0, action 0 is given twice"),
        (lambda: MDP(ROWS, R.ravel(), states=S + 1, actions=A), "from 0 to 2, got 3"),
        (lambda: MDP.from_gymnasium(TABLE | {1: {}}), "state 1 has none"),
        (lambda: MDP.from_gymnasium(TABLE | {1: [[(1, 3, 0, False)]]}), r"table\[1\]\[0\]: the n"),
        (lambda: MDP.from_gymnasium(TABLE | {1: [[(1, 0, 0, "False")]]}), "True or False"),
        (lambda: MDP.from_gymnasium({5: TABLE[0]}), "numbered from 0"),
    ],
)
def test_faults_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
