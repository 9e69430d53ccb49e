import numpy as np
import pytest
from scipy import stats

from stanchion.audit import saliency

A, B = [[1, 0], [0.6, 0.8]], [[0, 1], [0.6, 0.8]]


def test_worked_example():
    assert (saliency.shift(A, B), saliency.shift(np.multiply(A, 7), A)) == pytest.approx((0.4, 0.2))


def test_verdicts_follow_welchs_test():
    def embed(texts):
        return [[np.cos(float(text)), np.sin(float(text))] for text in texts]

    def around(angle, count):
        return [str(x) for x in rng.normal(angle, 0.05, count)]

    rng = np.random.default_rng(0)
    edited = {"a": around(1, 5), "b": around(1, 5), "c": around(0, 5), "d": around(1, 5)}
    controls, repeat = {"a": around(0, 5), "b": around(1.2, 5)}, around(0, 8)
    found = saliency.from_descriptions(
        ["0"], edited, repeat=repeat, controls=controls, embedder=embed
    )
    verdicts = [score.verdict for score in found.values()]
    assert verdicts == ["clear", "within control", "within noise", "no control"]
    shifts = (1 - np.cos(np.array(texts, float)) for texts in (edited["a"], repeat))
    expected = stats.ttest_ind(*shifts, equal_var=False).confidence_interval()
    assert (found["a"].above_floor.low, found["a"].above_floor.high) == pytest.approx(expected)
    assert saliency.from_descriptions(["0"], edited, embedder=embed)["a"].verdict == "no floor"


def test_a_real_embedder_sees_what_is_missing():
    edited = {"dog": ["An empty lawn."], "ball": ["A dog is on a lawn."]}
    found = saliency.from_descriptions(["A dog plays with a ball on a lawn."], edited)
    assert found["dog"].shift > found["ball"].shift + 0.15


def test_geometry():
    mask = np.zeros((3, 4), bool)
    mask[0, :2] = True
    found = saliency.geometry(mask, np.arange(12).reshape(3, 4))
    assert (found.area, found.distance, found.saliency) == pytest.approx((1 / 6, 2**0.5 / 5, 1))


def test_agreement_counts_ties_and_lone_objects():
    found = saliency.agreement([3, 2, 1, 5, 5, 9, 1, 2], [3, 1, 2, 1, 0, 9, 2, 1], list("aaabbcdd"))
    assert (found.top_1.value, found.tau.value) == pytest.approx((1.5 / 3, (1 / 3 - 1) / 2))
    assert (found.scenes, found.single, found.tied, found.constant) == (3, 1, 1, 1)


def test_biases_equal_scipys_with_a_bootstrap_over_scenes():
    rng = np.random.default_rng(0)
    scenes, area, person = np.repeat(range(40), 3), rng.integers(9, size=120), rng.random(120) < 0.3
    own, people = area + rng.normal(0, 3, (2, 120)).round()
    found = saliency.biases(own, scenes, area=area, distance=area, is_person=person)
    size = stats.spearmanr(own, area).statistic
    expected = [size, -size, stats.pearsonr(own, person).statistic]
    assert [each.value for each in found.values()] == pytest.approx(expected)
    rows = np.arange(120).reshape(40, 3)[rng.integers(40, size=(500, 40))].reshape(500, -1)
    draws = [stats.spearmanr(own[r], area[r]).statistic for r in rows]
    assert [found["size"].low, found["size"].high] == pytest.approx(
        np.quantile(draws, [0.025, 0.975]), abs=0.025
    )
    gap = saliency.biases(own, scenes, area=area, reference=people)["size"].value
    assert gap == pytest.approx(size - stats.spearmanr(people, area).statistic)


def test_packed_runs_are_added_up_as_pycocotools_packs_them():
    from pycocotools import mask

    from stanchion.audit.saliency._coco import _run_total

    for density in (0.001, 0.3, 0.99):
        pixels = np.asfortranarray(np.random.default_rng(0).random((90, 70)) < density)
        assert _run_total(mask.encode(pixels)["counts"]) == 6300


def test_few_scenes_give_no_false_interval():
    one = saliency.agreement([1, 2, 3], [1, 3, 2], [0, 0, 0]).tau
    assert (one.value, np.isnan([one.low, one.high]).all()) == (pytest.approx(1 / 3), True)
    two = saliency.agreement([1, 2, 3, 4] * 2, [2, 4, 1, 3] * 2, [0] * 4 + [1] * 4).tau
    assert (two.value, two.high) == (0, 0)  # τ is no share, and gets no Wilson interval
