from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from stanchion.audit import shapley
from stanchion.audit.shapley._attribution import efficient
from stanchion.audit.shapley._columns import Columns
from stanchion.audit.shapley._game import Game
from stanchion.audit.shapley._training import noisy_values

FIXTURE = Path(__file__).parents[2] / "fixtures" / "shapley_amortizer_v1.safetensors"


def rows_of(count, seed):
    rng = np.random.RandomState(seed)
    frame = pd.DataFrame(
        {"a": rng.randn(count), "b": rng.rand(count), "c": rng.randint(5, size=count)}
    )
    frame["kind"] = pd.Categorical(rng.choice(["x", "y", "z"], count))
    frame.loc[::9, "b"] = np.nan
    return frame


def f(x):
    return x.a * (x.kind == "x") + 2 * (x.b.fillna(0) > 0.37) + x.c / 4 - 2


@pytest.fixture(scope="module")
def fitted():
    return shapley.Amortizer.fit(f, rows_of(600, 0), samples=10_000)


def test_it_is_near_the_exact_values_and_knows_how_near(fitted):
    rows = rows_of(200, 1)
    found, truth = fitted.explain(rows), shapley.exact(f, rows, rows_of(600, 0))
    error = shapley.fidelity(found.values, truth.values).relative_error.value
    assert error < 0.12
    assert error / 2 < fitted.error.relative_error.value < error * 2
    np.testing.assert_allclose(found.base_values + found.values.sum(1), f(rows), atol=1e-12)


@pytest.mark.parametrize("variant", shapley.VARIANTS)
def test_its_targets_are_unbiased(variant):
    def g(x):
        return x[:, 0] * x[:, 1] * x[:, 2] + x[:, 3] ** 2 - 1

    rows = np.random.default_rng(0).normal(size=(12, 4))
    game = Game(g, Columns.of({"background": rows}, ()), rows, variant, 100, 0, 0)
    targets = noisy_values(game, np.tile(rows[:2], (20_000, 1)), False).reshape(-1, 2, 4)
    truth = shapley.exact(g, rows[:2], rows, variant=variant).values
    assert (abs(targets.mean(0) - truth) < 5 * targets.std(0) / 20_000**0.5 + 2e-3).all()


def test_the_efficiency_step_mends_the_penalised_optimum():
    found = efficient(np.array([[1.0588, 2.0588, -0.4412]]), np.array([4.0]))
    np.testing.assert_allclose(found, [[1.5, 2.5, 0]], atol=1e-12)


def test_it_is_saved_and_loaded(fitted, tmp_path):
    fitted.save(path := tmp_path / "a.safetensors")
    loaded, rows = shapley.Amortizer.load(path, f), rows_of(5, 1)
    assert loaded.error == fitted.error
    shuffled = rows[["kind", "c", "b", "a"]]
    np.testing.assert_array_equal(loaded.explain(shuffled).values, fitted.explain(rows).values)
    retyped = rows.assign(kind=rows.kind.cat.reorder_categories(rows.kind.cat.categories[::-1]))
    assert not loaded._columns.is_typed_alike(retyped)
    with pytest.raises(ValueError, match="not the function"):
        shapley.Amortizer.load(path, lambda x: f(x) + x.a / 10)


def test_an_unseen_category_is_explained(fitted):
    rows = rows_of(20, 1)
    rows["kind"] = rows.kind.astype(str).mask(rows.index % 2 == 0, "w")
    found, truth = fitted.explain(rows), shapley.exact(f, rows, rows_of(600, 0))
    np.testing.assert_allclose(found.base_values + found.values.sum(1), f(rows), atol=1e-12)
    assert shapley.fidelity(found.values, truth.values).relative_error.value < 0.15


def test_version_1_opens():
    rows = rows_of(50, 1)
    found = shapley.Amortizer.load(FIXTURE, f).explain(rows)
    truth = shapley.exact(f, rows, rows_of(600, 0))
    assert shapley.fidelity(found.values, truth.values).relative_error.value < 0.15


def test_counterfactual_bases_survive_saving_and_no_row_does(tmp_path):
    rows, options = np.random.default_rng(0).normal(size=(200, 1)), {"variant": "counterfactual"}
    (fitted := shapley.Amortizer.fit(np.ravel, rows, samples=50, **options)).save(tmp_path / "a")
    found = shapley.Amortizer.load(tmp_path / "a", np.ravel).explain(rows)
    np.testing.assert_array_equal(found.values, fitted.explain(rows).values)
    expected = shapley.exact(np.ravel, rows, rows, **options).values
    assert np.abs(found.values - expected).mean() < 0.15 * np.abs(expected).mean()
    assert not np.isin(safetensors.numpy.load_file(tmp_path / "a")["anchors"], rows).any()


def test_too_few_rows():
    with pytest.raises(ValueError, match="20 distinct"):
        shapley.Amortizer.fit(np.ravel, np.ones((100, 1)))
