import subprocess
import sys
import tracemalloc
from pathlib import Path

import faiss
import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power as power
from scipy.linalg import orthogonal_procrustes
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, normalize

from stanchion.serve.embeddings import Adapter, MismatchWarning

PLAIN = {"center": False, "identity_prior": False, "whiten": False, "residual": None}
FIXTURE = Path(__file__).parents[2] / "fixtures" / "embedding_adapter_v1.safetensors"
pytestmark = pytest.mark.filterwarnings("error")


def test_each_option_is_its_formula(make_pairs):
    new, old = make_pairs(300)
    new = normalize(new + 0.1)

    def assert_maps(expected, **options):
        adapter = Adapter(**PLAIN | options).fit(7 * new, old / 3)
        np.testing.assert_allclose(adapter.transform(new), normalize(expected), atol=2e-4)

    turn = orthogonal_procrustes(new, old)[0]
    assert_maps(new @ turn)
    x, y = new - new.mean(0), old - old.mean(0)
    assert_maps(x @ orthogonal_procrustes(x, y)[0] + old.mean(0), center=True)
    padded = (np.vstack([rows, np.eye(24)]) for rows in (new, old))
    assert_maps(new @ orthogonal_procrustes(*padded)[0], identity_prior=True)
    a, b = (rows.T @ rows + np.eye(24) * len(rows) / 24 for rows in (new, old))
    inner = orthogonal_procrustes(new @ power(a, -0.5), old @ power(b, -0.5))[0]
    assert_maps(new @ power(a, -0.5) @ inner @ power(b, 0.25), whiten=True)
    choice = Adapter(**PLAIN | {"residual": "ridge"}).fit(new, old).choice_
    ridge = Ridge(float(choice.split()[-1][:-1]), fit_intercept=False).fit(new, old - new @ turn)
    assert_maps(new @ turn + ridge.predict(new), residual="ridge")


@pytest.mark.parametrize("widths", [(24, 24), (10, 24)])
def test_a_rigid_pair_is_recovered_by_the_simplest_map(make_pairs, widths):
    new, old = make_pairs(400, widths, noise=0)
    adapter = Adapter().fit(new[:300], old[:300])
    assert adapter.choice_ == "procrustes"
    np.testing.assert_allclose(adapter.transform(new[300:]), old[300:], atol=1e-4)
    assert adapter.rigidity_.cosine.value == pytest.approx(1)


def test_the_default_finds_what_helps(make_pairs):
    new, old = make_pairs(3000, (8, 8), noise=0, decay=1)
    assert Adapter().fit(new, new).choice_ == "no adapter"
    stretched = Adapter().fit(new * np.geomspace(1, 5, 8), old)
    assert stretched.trials_[stretched.choice_] > 0.98 > 0.92 > stretched.trials_["procrustes"]
    assert stretched.rigidity_.linear_gain > 0.03
    bent = Adapter().fit(new, old + np.abs(new))
    assert "MLP" in bent.choice_
    with pytest.raises(ValueError, match="an MLP is no matrix"):
        bent.to_matrix()


def test_chunks_in_any_order_give_the_same_fit_and_copies_do_not_leak(make_pairs):
    new, old = make_pairs(12_000, (6, 5), noise=0.3)
    whole, chunked = Adapter(residual="ridge").fit(new, old), Adapter(residual="ridge")
    for rows in np.array_split(np.random.default_rng(0).permutation(12_000), [1, 50, 11_000]):
        chunked.partial_fit(new[rows], old[rows])
    assert chunked.trials_ == pytest.approx(whole.trials_, abs=1e-3)
    np.testing.assert_allclose(chunked.transform(new), whole.transform(new), atol=1e-5)
    new, old = make_pairs(50, noise=0.3)
    once, often = (Adapter(**PLAIN).fit(new.repeat(n, 0), old.repeat(n, 0)) for n in (1, 9))
    assert often.rigidity_.cosine.value == pytest.approx(once.rigidity_.cosine.value, abs=1e-4)


def test_whole_identities_are_held_out(make_pairs):
    def photos(people, seed):
        pair, rng = (
            make_pairs(people, (64, 64), noise=0.6, decay=1, seed=seed),
            np.random.default_rng(0),
        )
        return [normalize(r.repeat(5, 0) + rng.normal(size=(5 * people, 64)) / 100) for r in pair]

    new, old = photos(100, 1)
    grouped = Adapter(**PLAIN).fit(new, old, groups=np.arange(500) // 5)
    unseen_new, unseen_old = photos(200, 2)
    cosine = np.sum(grouped.transform(unseen_new) * unseen_old, axis=1).mean()
    assert cosine - 0.08 < grouped.rigidity_.cosine.value < cosine + 0.02
    assert Adapter(**PLAIN).fit(new, old).rigidity_.cosine.value > cosine + 0.1
    assert grouped.rigidity_.held_out % 5 == 0


def test_it_is_a_scikit_learn_transformer_and_needs_no_torch(make_pairs):
    new, old = make_pairs(100)
    adapter = Adapter(**PLAIN)
    with pytest.raises(NotFittedError):
        adapter.transform(new)
    piped = make_pipeline(Normalizer(), clone(adapter)).fit(new, old).transform(new)
    np.testing.assert_allclose(piped, adapter.fit_transform(new, old), atol=1e-5)
    framed = make_pipeline(clone(adapter)).set_output(transform="pandas").fit_transform(new, old)
    assert framed.columns[-1] == "adapter23"
    program = "import sys, stanchion.serve.embeddings; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_pairs_needed_are_enough_and_the_bound_is_above_them(make_pairs):
    def fitted(count, seed):
        return Adapter(**PLAIN).fit(*make_pairs(count, (32, 32), noise=0.3, decay=1, seed=seed))

    pilot = fitted(1000, 0)
    assert pilot.rigidity_.noise == pytest.approx(0.09, rel=0.1)
    needed = pilot.pairs_needed(excess=0.004)
    queries, exact = make_pairs(2000, (32, 32), noise=0, decay=1, seed=1)
    for count, low, high in [(needed.estimate, 0.003, 0.005), (10 * needed.estimate, 0, 0.0006)]:
        errors = [np.square(fitted(count, s).transform(queries) - exact).sum(1) for s in (2, 3, 4)]
        assert low < np.mean(errors) < high
    turn = orthogonal_procrustes(queries, exact)[0]
    assert 0.004 / 50 < np.sum((fitted(needed.bound, 5).to_matrix()[0] - turn) ** 2) < 0.004
    assert Adapter().fit(*make_pairs(99, (9, 8))).pairs_needed().bound is None


def test_certified_matches_are_the_old_models_and_margins_are_tight(make_pairs):
    new, old = make_pairs(2600, (8, 8), noise=0.1, decay=1)
    gallery = np.vstack([old[2000:2100], old[2000:2001]])
    adapter = Adapter(**PLAIN).fit(new[:2000], old[:2000])
    found, queries = adapter.certify(new[2100:], 5 * gallery), adapter.transform(new[2100:])
    assert np.array_equal(found.rows, (queries @ gallery[:100].T).argmax(1))
    shifts = np.linalg.norm(queries - old[2100:], axis=1)
    assert np.mean(shifts <= found.radius) == pytest.approx(0.95, abs=0.04)
    assert 0.1 < found.certified.mean() < 0.9
    is_same = found.rows == (old[2100:] @ gallery[:100].T).argmax(1)
    assert is_same[found.certified & (shifts <= found.radius)].all()
    assert not is_same.all()
    for query, row, margin in zip(queries[:20], found.rows, found.margins, strict=False):
        ways = normalize(np.delete(gallery[:100], row, 0) - gallery[row])
        for factor in (0.99, 1.01):
            winners = ((query + factor * margin * ways) @ gallery[:100].T).argmax(1)
            assert (winners == row).all() == (factor < 1)


def test_exports_search_alike_in_a_real_faiss_index(make_pairs, tmp_path):
    new, old = make_pairs(600, (24, 16))
    adapter = Adapter(center=True, whiten=True, residual=None).fit(new[:300], old[:300])
    matrix, offset = adapter.to_matrix()
    queries = adapter.transform(new[300:])
    np.testing.assert_allclose(normalize(new[300:] @ matrix + offset), queries, atol=1e-5)
    index = faiss.IndexFlatIP(16)
    index.add(old)
    faiss.write_index(adapter.to_faiss(index), str(tmp_path / "index"))
    scores, rows = faiss.read_index(str(tmp_path / "index")).search(3 * new[300:], 1)
    found = adapter.certify(new[300:], old)
    assert np.array_equal(rows[:, 0], found.rows)
    np.testing.assert_allclose(scores[:, 0], found.scores, atol=1e-5)


@pytest.mark.parametrize("count", [26, 200])
def test_a_saved_adapter_is_the_same_and_refuses_other_models(make_pairs, tmp_path, count):
    new, old = make_pairs(count)
    adapter, path = (
        Adapter(residual="mlp", whiten=False, old_model="a", new_model="b"),
        tmp_path / "f",
    )
    adapter.fit(new, old).save(path)
    loaded = Adapter.load(path, old_model="a", new_model="b")
    assert np.array_equal(loaded.transform(new), adapter.transform(new))
    assert (loaded.rigidity_, loaded.trials_) == (adapter.rigidity_, adapter.trials_)
    assert loaded.get_params() == adapter.get_params()
    for names, message in [
        ({"new_model": "c"}, "new model b, not for c$"),
        ({"old_model": "b"}, "swapped"),
    ]:
        with pytest.raises(ValueError, match=message):
            Adapter.load(path, **names)
    with pytest.raises(ValueError, match="a loaded adapter has no pairs"):
        loaded.partial_fit(new, old)


def test_an_adapter_of_version_1_opens_whole():
    """It swaps the first two coordinates of three, and has an MLP that adds next to nothing."""
    adapter = Adapter.load(FIXTURE, old_model="old", new_model="new")
    np.testing.assert_allclose(adapter.transform([[3, 4, 0]]), [[0.8, 0.6, 0]], atol=1e-5)
    assert (adapter.choice_, adapter.rigidity_.held_out) == ("procrustes, MLP residual", 20)
    assert adapter.certify([[1, 0, 0]], np.eye(3)).certified.all()


def test_mistakes_are_named_and_leave_the_fit_as_it_was(make_pairs):
    new, old = make_pairs(500)
    adapter = Adapter(**PLAIN).fit(new, old)
    before, row = adapter.transform(new), np.arange(500)[:, None]
    for pair, message in [
        ((new, old[1:]), "new has 500 rows and old has 499"),
        ((new * (row != 7), old), "row 7 of new, counting from 0, is all zeros"),
        ((new, np.where(row == 9, np.nan, old)), "row 9 of old, counting from 0, holds NaN"),
        ((new, np.roll(old, 1, 0)), "the pairs look shuffled"),
        ((new[0], old[0]), "must have a row per item"),
    ]:
        with pytest.raises(ValueError, match=message):
            adapter.fit(*pair)
    with pytest.raises(ValueError, match="look shuffled"):
        adapter.partial_fit(new, old[::-1])
    with pytest.warns(MismatchWarning, match="gallery should hold the old model's"):
        adapter.certify(new, new)
    assert np.array_equal(adapter.transform(new), before)
    with pytest.warns(MismatchWarning, match="of the pairs look shuffled"):
        Adapter().fit(new, np.vstack([old[:300], old[:299:-1]]))
    with pytest.warns(UserWarning, match="10 pairs do not determine a map of 24"):
        Adapter().fit(new[:10], old[:10])
    with pytest.warns(MismatchWarning, match="Were old and new swapped"):
        adapter.transform(old)
    with pytest.raises(ValueError, match=r"9 columns, got 8, as the other model's do"):
        Adapter().fit(*make_pairs(99, (9, 8))).transform(np.ones((1, 8)))
    for options in ({"center": "yes"}, {"residual": "none"}, {"identity_prior": True}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Adapter(**options).fit(new, old[:, :20])


def test_a_mapped_file_is_never_read_whole(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.float16, (1_200_000, 64))
    rng = np.random.default_rng(0)
    for first in range(0, len(rows), 100_000):
        rows[first : first + 100_000] = rng.random((100_000, 64), np.float32) - 0.5
    tracemalloc.start()
    adapter = Adapter(**PLAIN).fit(rows, rows[:, ::-1])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < rows.size * 4 * 0.6
    np.testing.assert_allclose(adapter.to_matrix()[0], np.eye(64)[::-1], atol=1e-5)
