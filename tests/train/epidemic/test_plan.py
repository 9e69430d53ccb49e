import json
from fractions import Fraction
from math import comb

import numpy as np
import pytest
from scipy.stats import chisquare, hypergeom

from stanchion.train.epidemic import Plan, dirichlet_shards, plan
from stanchion.train.epidemic._plan import draw_peers


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((100, 10, 200, 15, 7), 0.9739),
        ((20, 3, 2000, 6, 3), 1),
        ((10**5, 10**4, 200, 30, 15), 0.9368),
    ],
)
def test_known_probabilities(sizes, expected):
    assert Plan(*sizes).probability == pytest.approx(expected, abs=5e-5)


def test_the_least_peers_grow_with_the_logarithm():
    assert [plan(10**k, 10 ** (k - 1), 200).peers for k in range(2, 6)] == [16, 24, 30, 34]
    with pytest.raises(ValueError, match=r"no plan exists with 25 peers.* is 26"):
        plan(1000, 100, 200, peers=25)


@pytest.mark.parametrize("seed", range(30))
def test_a_plan_is_the_first_that_exact_fractions_accept(seed):
    rng = np.random.default_rng(seed)
    nodes, rounds = int(rng.integers(2, 40)), int(rng.integers(1, 9))
    faulty, confidence = int(rng.integers((nodes + 1) // 2)), rng.choice([0.51, 0.9, 0.999, 1])

    def chance(peers, trim):
        ways = sum(comb(faulty, k) * comb(nodes - 1 - faulty, peers - k) for k in range(trim + 1))
        return Fraction(ways, comb(nodes - 1, peers)) ** ((nodes - faulty) * rounds)

    pairs = ((peers, trim) for peers in range(1, nodes) for trim in range(peers // 2 + 1))
    expected = next(pair for pair in pairs if chance(*pair) >= Fraction(float(confidence)))
    found = plan(nodes, faulty, rounds, confidence=confidence)
    assert (found.peers, found.trim) == expected
    assert found.probability == pytest.approx(float(chance(*expected)), rel=1e-9)


def test_a_tail_too_small_to_subtract_from_one_still_counts():
    tail = hypergeom.sf(40, 10**8 - 1, 10**7, 80)
    assert tail < 1e-16
    expected = np.exp(-tail * 9e7 * 1e9)
    assert Plan(10**8, 10**7, 10**9, 80, 40).probability == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plan(10, 5, 1), "faulty must be under half of the 10 nodes, got 5"),
        (lambda: plan(10**6, 490_000, 1000), "needs more than 1,023 peers"),
        (lambda: plan(10, 1, 0), "rounds must be from 1"),
        (lambda: plan(10, 1, 1, confidence=99), r"confidence must be in \(0, 1\]"),
        (lambda: plan(10, 1, 1, peers=10), "peers must be from 1 to 9"),
        (lambda: Plan(10, 1, 1, 3, 2), "trim must be from 0 to 1"),
        (lambda: dirichlet_shards([0, 1], 3), "count must be from 1 to 2"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_draws_are_uniform_over_the_others():
    drawn = np.array([draw_peers(Plan(8, 1, 1, 3, 1), 5, 2, number) for number in range(2000)])
    counts = np.bincount(drawn.ravel())
    assert (np.diff(drawn) > 0).all()
    assert counts[2] == 0
    assert chisquare(np.delete(counts, 2)).pvalue > 0.01


@pytest.mark.parametrize(("alpha", "low", "high"), [(0.01, 0.7, 1), (1000, 0.1, 0.2)])
def test_shards_divide_all_rows_as_unevenly_as_asked(alpha, low, high):
    labels = np.random.default_rng(0).integers(10, size=3000)
    shards = dirichlet_shards(labels.astype(str), 30, alpha=alpha)
    assert sorted(np.concatenate(shards)) == [*range(3000)]
    assert low < np.mean([np.bincount(labels[rows]).max() / len(rows) for rows in shards]) <= high


def test_the_command(stanchion):
    options = ("epidemic", "plan", "--nodes", 100, "--rounds", 200, "--faulty")
    assert "Pull 16 peers per round, and trim 8." in stanchion(*options, 10)[1]
    assert json.loads(stanchion(*options, 10, "--json")[1])["messages_per_round"] == 1600
    code, _, errors = stanchion(*options, 50)
    assert (code, errors[:21]) == (1, "error: no plan exists")
