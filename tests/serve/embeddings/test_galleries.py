import gc
from pathlib import Path

import faiss
import numpy as np
import pytest
from sklearn.preprocessing import normalize

from stanchion.serve.embeddings import Adapter, MismatchWarning

FIXTURES = Path(__file__).parents[2] / "fixtures"
pytestmark = pytest.mark.filterwarnings("error")
INDEXES = ["Flat", "IDMap,Flat", "IVF4,Flat", "HNSW16", "SQ8"]


def long_vectors(*, new_is_unit=False):
    rng = np.random.default_rng(0)
    old = (normalize(rng.normal(size=(600, 32))) * rng.uniform(15, 25, (600, 1))).astype("f4")
    turn = np.linalg.qr(rng.normal(size=(32, 32)))[0].astype("f4")
    queries = old + rng.normal(size=old.shape).astype("f4") / 3
    embed = (lambda x: normalize(x @ turn)) if new_is_unit else (lambda x: x @ turn / 4)
    return old, embed(old), embed(queries)


def index_of(rows, kind="Flat", metric=faiss.METRIC_L2):
    index = faiss.index_factory(rows.shape[1], kind, metric)
    index.train(rows)
    index.add_with_ids(rows, np.arange(len(rows))) if "IDMap" in kind else index.add(rows)
    return index


@pytest.mark.parametrize("new_is_unit", [False, True])
@pytest.mark.parametrize("kind", INDEXES)
def test_a_search_by_distance_gets_the_old_lengths(kind, new_is_unit):
    old, new, queries = long_vectors(new_is_unit=new_is_unit)
    adapted = Adapter().fit(new, old).to_faiss(index_of(old, kind))
    assert np.mean(adapted.search(queries, 1)[1][:, 0] == np.arange(600)) > 0.9


def test_lengths_are_restored_and_saved(tmp_path):
    old, new, _ = long_vectors()
    Adapter().fit(new, old).save(tmp_path / "adapter")
    adapter = Adapter.load(tmp_path / "adapter")
    np.testing.assert_allclose(adapter.transform(new, lengths=True), old, atol=1e-3)
    index = index_of(old[:300])
    adapter.to_faiss(index).add(new[300:])
    np.testing.assert_allclose(index.reconstruct_n(300, 300), old[300:], atol=0.05)


@pytest.mark.parametrize("new_is_unit", [False, True])
@pytest.mark.parametrize("kind", ["Flat", "HNSW16", "OPQ4,SQ8"])
def test_an_index_that_was_read_back_is_not_mapped_twice(kind, new_is_unit):
    old, new, queries = long_vectors(new_is_unit=new_is_unit)
    adapter = Adapter().fit(new, old)
    kept = adapter.to_faiss(index_of(old[:300], kind))
    again = adapter.to_faiss(faiss.deserialize_index(faiss.serialize_index(kept)))
    gc.collect()
    for index in (kept, again):
        index.add(new[300:])
    stored = (faiss.downcast_index(index.index).reconstruct_n(0, 600) for index in (again, kept))
    np.testing.assert_array_equal(*stored)
    assert np.mean(again.search(queries, 1)[1][:, 0] == np.arange(600)) > 0.9


def test_the_index_decides_on_lengths():
    old, new, queries = long_vectors()
    distances = Adapter().fit(new, old).to_faiss(index_of(normalize(old))).search(queries, 1)[0]
    assert distances.max() < 0.1
    with pytest.raises(ValueError, match="as they were indexed"):
        Adapter().fit(new, normalize(old)).to_faiss(index_of(old))


def test_new_documents_do_not_crowd_out_old_ones():
    rng = np.random.default_rng(0)
    topics = rng.normal(size=(100, 48)).repeat(30, 0)
    items = topics + 0.6 * rng.normal(size=topics.shape)
    asked = items + 0.6 * rng.normal(size=topics.shape)
    quirks = rng.normal(size=(2, 48, 48)) / 4

    def embed(rows, model):
        return normalize(rows + 0.9 * np.sin(rows @ quirks[model])).astype("f4")

    adapter = Adapter(residual=None).fit(embed(items, 1), embed(items, 0))
    index = index_of(embed(items[::2], 0), metric=faiss.METRIC_INNER_PRODUCT)
    crowded = faiss.clone_index(index)
    crowded.add(adapter.transform(embed(items[1::2], 1)))
    (adapted := adapter.to_faiss(index)).add(embed(items[1::2], 1))
    queries = embed(asked[::2], 1)
    found = adapted.search(queries, 1)[1], crowded.search(adapter.transform(queries), 1)[1]
    kept, lost = (np.mean(rows[:, 0] == np.arange(1500)) for rows in found)
    assert adapted.ntotal == 3000
    assert kept > lost + 0.03
    np.testing.assert_allclose(np.linalg.norm(index.reconstruct_n(0, 3000), axis=1), 1, 1e-5)


def test_close_relatives_are_told_apart():
    rng = np.random.default_rng(0)
    old = rng.normal(size=(1200, 64)) * 0.95 ** np.arange(64)
    new = old.copy()
    new[:, -24:-12] += rng.normal(size=(1200, 12)) / 5
    old[:, -12:] += rng.normal(size=(1200, 12)) / 5
    swapped = Adapter().fit(old[:1000], new[:1000])
    swapped.transform(old[1000:1008])
    with pytest.warns(MismatchWarning, match="swapped"):
        swapped.transform(new[1000:1008])


def test_files_that_are_named_the_other_way(make_pairs, tmp_path):
    for name, rows in zip(("new", "old"), make_pairs(200), strict=True):
        np.save(tmp_path / f"{name}_items.npy", rows)
    with pytest.warns(MismatchWarning, match="swapped"):
        Adapter().fit_files(tmp_path / "old_items.npy", tmp_path / "new_items.npy")


@pytest.mark.parametrize("version", [1, 2])
def test_stored_adapters_make_documents(version):
    adapter = Adapter.load(FIXTURES / f"embedding_adapter_v{version}.safetensors")
    rows = np.eye(adapter.n_features_in_)[:3]
    cosines = (adapter.transform(rows, documents=True) * adapter.transform(rows)).sum(1)
    assert ((cosines > 0.7) & (cosines < 1.0001)).all()
    assert adapter.old_length_ == (None if version == 1 else pytest.approx(3))
