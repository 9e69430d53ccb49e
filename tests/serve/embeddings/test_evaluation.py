import numpy as np
import pytest
from sklearn.metrics import roc_curve, top_k_accuracy_score
from sklearn.preprocessing import normalize

from stanchion.common.statistics import ratio_by_group
from stanchion.serve.embeddings import Adapter, evaluate
from stanchion.serve.embeddings._search import nearest


@pytest.fixture(scope="module")
def adapter(make_pairs):
    return Adapter(whiten=False, residual=None).fit(*make_pairs(400, noise=0.4, seed=1))


def test_scores_equal_scikit_learns(adapter, make_pairs):
    new, old = make_pairs(300, noise=0.4)
    gallery, labels = (
        normalize(old + np.random.default_rng(5).normal(size=old.shape) / 4),
        np.arange(300),
    )
    options = {"labels": labels, "gallery": gallery, "gallery_labels": labels, "k": 5, "far": 0.01}
    result = evaluate(adapter, new, old, **options)
    kinds = [(result.old, old), (result.adapted, adapter.transform(new)), (result.unadapted, new)]
    for found, queries in kinds:
        scores = queries @ gallery.T
        assert found.rank1.value == pytest.approx(top_k_accuracy_score(labels, scores, k=1))
        assert found.recall.value == pytest.approx(top_k_accuracy_score(labels, scores, k=5))
        fars, tars, _ = roc_curve(np.eye(300).ravel(), scores.ravel())
        assert found.tar.value == pytest.approx(tars[fars <= 0.01].max())
    assert result.recovery.value == pytest.approx(
        result.adapted.rank1.value / result.old.rank1.value
    )
    assert result.recovery.low < result.recovery.value < result.recovery.high < 1

    carried = evaluate(adapter, new, old, **options, threshold=0.5)
    impostors = [(queries @ gallery.T)[~np.eye(300, dtype=bool)] for _, queries in kinds[:2]]
    assert carried.far == pytest.approx(np.mean(impostors[0] > 0.5))
    assert np.mean(impostors[1] > carried.adapted.threshold) == pytest.approx(carried.far, abs=1e-4)


def test_labels_match_however_a_file_spells_them_and_strangers_are_counted(adapter, make_pairs):
    new, old = make_pairs(200, noise=0.4)

    def scored(labels):
        padded = [f"{k:03}" for k in range(200)]
        return evaluate(adapter, new, old, labels=labels, gallery=old, gallery_labels=padded)

    assert scored(range(200)) == scored([f"{k:03}" for k in range(200)])
    with pytest.warns(UserWarning, match="20 of the 200 queries have a label that the gallery"):
        scored([*range(180), *range(900, 920)])


def test_without_a_gallery_each_query_searches_the_others(adapter, make_pairs):
    new, old = make_pairs(200, noise=0.4)
    before, after = ((q @ old.T - 9 * np.eye(200)).argmax(1) for q in (old, adapter.transform(new)))
    result = evaluate(adapter, new, old)
    assert (result.old.rank1.value, result.old.tar) == (1, None)
    assert result.old.rank1.low < 1
    assert result.recovery.value == np.mean(before == after)
    labels = np.array(["alone", *("ab"[int(x > 0)] for x in new[1:, 0])])
    result = evaluate(adapter, new, old, labels=labels)
    assert (result.queries, result.adapted.rank1.value) == (
        199,
        np.mean((labels[after] == labels)[1:]),
    )


@pytest.mark.parametrize("k", [1, 7])
def test_the_blocked_search_is_a_stable_sort(k):
    rng = np.random.default_rng(0)
    gallery = rng.choice(np.float32([-0.25, 0.25]), (9000, 16))  # exact scores, full of ties
    scores = gallery[:1100] @ gallery.T - 9 * np.eye(1100, 9000, dtype=np.float32)
    rows, _ = nearest(gallery[:1100], gallery, k, skip_own=True)
    assert np.array_equal(rows, np.argsort(-scores, kind="stable")[:, :k])


def test_rows_of_one_group_count_once_in_an_interval():
    values = np.arange(200) % 4 == 0
    single = ratio_by_group(values, np.ones(200), np.arange(200), seed=0)
    assert single.high - single.low == pytest.approx(2 * 1.96 * (0.25 * 0.75 / 200) ** 0.5, rel=0.1)
    assert single == ratio_by_group(values.repeat(5), np.ones(1000), np.arange(1000) // 5, seed=0)


def test_mistakes_are_named(adapter, make_pairs):
    new, old = make_pairs(60)
    for options, message in [
        ({"labels": range(59)}, "labels must be 60 in a row"),
        ({"labels": range(60), "gallery": old}, "gallery_labels must be given"),
        ({"labels": range(60)}, "no query has a label"),
        ({"labels": [1] * 60}, "there are no impostors"),
        ({"labels": [1, None] * 30}, r"labels\[1\] is missing"),
        ({"far": 1e-6}, "far must be at least 1 in"),
        ({"threshold": 1}, "cannot be carried over"),
        ({"gallery": old[:, 1:]}, "rows of gallery must have 24 columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate(adapter, new, old, **options)
    with pytest.raises(ValueError, match="look shuffled"):
        evaluate(adapter, new, old[::-1])
