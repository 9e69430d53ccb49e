from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import shap
from lightgbm import LGBMClassifier

from stanchion.audit import shapley

ROW, BACKGROUND = [[2, 3, 1]], [[0, 0, 0], [2, 2, 2]]


def toy(x):
    return x[:, 0] * x[:, 1] + x[:, 2]


def tangled(x):
    return np.tanh(x[:, :-1] * x[:, 1:]).sum(1) + x[:, 0] * x[:, 2] * x[:, -1] + x[:, 1]


def by_orders(worth, width):
    values, orders = np.zeros(width), list(permutations(range(width)))
    for order in orders:
        mask = np.zeros(width, bool)
        for k in order:
            before, mask[k] = worth(mask), True
            values[k] += worth(mask) - before
    return values / len(orders)


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("zero", [3, 3, 1]),
        ("filtered_conditional", [3, 3, 1]),
        ("mean", [2, 3, 0]),
        ("Joint marginal", [2, 3, 0]),
        ("marginal", [1.5, 2.5, 0]),
    ],
)
def test_worked_example(variant, expected):
    found = shapley.exact(toy, ROW, BACKGROUND, variant=variant)
    np.testing.assert_allclose(found.values, [expected], atol=5e-5)


def test_uniform_tends_to_the_middle_of_the_range():
    skewed = [*BACKGROUND, [0, 0, 0], [0, 0, 0]]
    found = shapley.exact(toy, ROW, skewed, variant="uniform", background_size=20_000)
    np.testing.assert_allclose(found.values, [[2, 3, 0]], atol=0.01)


def test_exact_is_the_mean_over_orders():
    rng = np.random.default_rng(0)
    row, background = rng.normal(size=5), rng.normal(size=(7, 5)) * [1, 2, 3, 4, 5]
    expected = by_orders(lambda mask: tangled(np.where(mask, row, background)).mean(), 5)
    np.testing.assert_allclose(
        shapley.exact(tangled, row, background).values[0], expected, atol=1e-12
    )


def test_conditional_equals_the_closed_form_for_normal_rows():
    rng, slopes, row = (
        np.random.default_rng(0),
        np.array([1, -2, 0, 0.5]),
        np.array([1, -1, 0.5, 1]),
    )
    covariance = 0.7 ** abs(np.subtract.outer(range(4), range(4)))
    background = rng.multivariate_normal(np.zeros(4), covariance, 20_000)

    def worth(mask):
        return slopes @ covariance[:, mask] @ np.linalg.solve(covariance[mask][:, mask], row[mask])

    found = shapley.exact(
        lambda x: x @ slopes, row, background, variant="conditional", background_size=2000
    )
    np.testing.assert_allclose(found.values[0], by_orders(worth, 4), atol=0.05)


@pytest.mark.parametrize("kind", ["number", "count", "text", "gaps"])
def test_conditional_shares_equally_between_copies(kind):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(300, 9))).add_prefix("x")
    rows.loc[0, "x0"] = 1.5
    levels = rows.x0.round().clip(-1, 1)
    rows["x0"] = rows["copy"] = {
        "number": rows.x0,
        "count": levels,
        "text": levels.map(str),
        "gaps": rows.x0.where(rows.x1 != rows.x1.max()).mask(
            (rng.random(300) < 0.2) & (rows.index > 0)
        ),
    }[kind]

    def f(x):
        return x.x0.astype(float).fillna(-1) + x.x1

    values = shapley.exact(f, rows[:1], rows, variant="conditional").values[0]
    assert values[0] == pytest.approx(values[-1], rel=0.1)
    assert values[0] > 0.4
    assert abs(values[2:-1]).max() < 0.1


def test_conditional_draws_are_unbiased(frame):
    from stanchion.audit.shapley._columns import Columns
    from stanchion.audit.shapley._game import Game
    from stanchion.audit.shapley._training import noisy_values

    columns = Columns.of({"rows": frame, "background": frame}, ())
    known = columns.encode("rows", frame)
    drawn = noisy_values(
        Game(credit, columns, known, "conditional", 100, None, 0), known[[0] * 20_000], False
    )
    exact = shapley.exact(credit, frame[:1], frame, variant="conditional").values[0]
    np.testing.assert_allclose(drawn.mean(0), exact, atol=0.02 * abs(exact).max())


@pytest.mark.parametrize("scale", [1, 500])
def test_compare_takes_probabilities_and_prices(scale):
    rows = np.random.default_rng(0).normal(size=(60, 3))
    found = shapley.compare(lambda x: scale / (1 + np.exp(-x[:, 0])), [2, 0, 0], rows)
    assert set(found.leading_features.values()) == {0}


def test_exact_equals_tree_shap_with_missing_values():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(400, 6))
    labels = tangled(rows) > 0
    rows[rng.random(rows.shape) < 0.1] = np.nan
    model = LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1).fit(rows, labels).booster_
    tree = shap.TreeExplainer(model, rows[:30], feature_perturbation="interventional")
    found = shapley.exact(lambda x: model.predict(x, raw_score=True), rows[30:40], rows[:30])
    np.testing.assert_allclose(found.values, tree.shap_values(rows[30:40]), atol=1e-6)


@pytest.mark.parametrize("variant", shapley.VARIANTS)
@pytest.mark.parametrize("width", [1, 2, 11])
def test_values_add_up_and_an_unused_feature_gets_nothing(variant, width):
    rng = np.random.default_rng(width)
    rows = rng.normal(size=(150, width))
    rows[:, 1:2] = 7  # a constant column, whose deviation is 0

    def f(x):
        return x[:, 0] + np.sin(x[:, 2:]).prod(1) - 1

    found = shapley.sample(f, rows[:3], rows, variant=variant, background_size=20)
    np.testing.assert_allclose(found.base_values + found.values.sum(1), f(rows[:3]), atol=1e-12)
    assert (abs(found.values[:, 1:2]) <= 4 * found.standard_errors[:, 1:2] + 1e-12).all()


@pytest.mark.parametrize(("width", "coalitions"), [(10, 120), (11, 400)])
def test_standard_errors_cover(width, coalitions):
    rng = np.random.default_rng(0)
    rows, background = rng.normal(size=(2, 4, width))
    truth = shapley.exact(tangled, rows, background).values
    runs = [
        shapley.sample(tangled, rows, background, coalitions=coalitions, seed=s) for s in range(60)
    ]
    covered = np.mean([abs(run.values - truth) < 1.96 * run.standard_errors for run in runs])
    assert 0.91 < covered < 0.985
    assert shapley.fidelity(np.mean([r.values for r in runs], 0), truth).relative_error.value < 0.02


def test_counterfactuals_have_a_base_for_each_row_and_report_failures():
    background = np.random.default_rng(0).normal(size=(40, 3))
    found = shapley.exact(toy, background[:9], background, variant="counterfactual")
    assert (found.base_values < 0).all()
    assert len(set(found.base_values)) == 9

    def rare(x):
        return 1 - 2.0 * (x[:, 0] == background[0, 0])

    with pytest.warns(UserWarning, match="39 of 40"):
        assert shapley.exact(rare, ROW, background, variant="counterfactual").failed_searches == 39
    with pytest.raises(ValueError, match="within f's range"):
        shapley.exact(lambda x: abs(toy(x)), ROW, background, variant="counterfactual", threshold=0)


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    found = pd.DataFrame(
        {
            "age": rng.integers(20, 70, 60),
            "debt": rng.normal(size=60).astype(np.float32),
            "job": pd.Categorical(rng.choice(["b", "a"], 60), ["z", "b", "a"], ordered=True),
            "town": rng.choice(["Ayr", "Ely", None], 60),
            "owner": rng.random(60) < 0.5,
            "code": rng.choice([10, 30], 60),
            "children": pd.array(rng.choice([0, 2, None], 60), "Int64"),
        }
    )
    found.loc[::7, "debt"] = np.nan
    return found


def credit(x):
    parts = x.age / 50, x.debt.fillna(0) * x.owner, x.job == "a", x.town.isna(), x.code / 30
    return sum(parts) - x.children.fillna(1).astype(float) - 2


@pytest.mark.parametrize("variant", shapley.VARIANTS)
def test_the_function_sees_only_real_levels_in_their_own_types(frame, variant):
    def f(x):
        assert all(x[c].dtype == frame[c].dtype for c in ("debt", "job", "town", "owner", "code"))
        assert all(x[c].dropna().isin(frame[c]).all() for c in ("job", "town", "code"))
        if variant == "marginal":
            assert x.dtypes.equals(frame.dtypes)
        return credit(x)

    options = {"variant": variant, "categorical": ["code"], "background_size": 10}
    found = shapley.exact(f, frame[:2], frame[frame.columns[::-1]], **options)
    np.testing.assert_allclose(found.base_values + found.values.sum(1), credit(frame[:2]))


def test_an_additive_model_of_a_frame(frame):
    found = shapley.exact(credit, frame[:3], frame)
    town = frame.town.isna()
    np.testing.assert_allclose(found.values[:, 3], town[:3] - town.mean(), atol=1e-6)


def test_a_row_typed_by_hand_takes_the_backgrounds_types():
    background = pd.DataFrame({"c": pd.Categorical([*"abcabc"]), "x": np.arange(6.0)})
    for level in (pd.Categorical(["c"]), ["c"]):
        row = pd.DataFrame({"c": level, "x": [None]})
        found = shapley.exact(lambda r: r.c.cat.codes + r.x.fillna(0), row, background)
        np.testing.assert_allclose(found.values, [[1, -2.5]])


def test_arrays_keep_their_type():
    codes, prices = np.array([[0, 1], [2, 0]]), np.array([1.0, 2, 5])
    found = shapley.exact(lambda x: prices[x].sum(1), codes[:1], codes)
    np.testing.assert_allclose(found.values, [[-2, 0.5]])


def test_a_constant_column_is_not_a_distance():
    background = np.column_stack([np.random.default_rng(0).normal(size=(30, 2)), np.full(30, 0.1)])
    found = shapley.exact(lambda x: x[:, :2].sum(1), [2, 2, 1], background, variant="conditional")
    assert found.values[0, 2] == pytest.approx(0, abs=1e-12)


def test_shaps_plots_take_the_result(frame):
    import matplotlib

    matplotlib.use("agg")
    explanation = shapley.exact(credit, frame[:5], frame).to_shap()
    axes = shap.plots.waterfall(explanation[0], show=False)
    assert any("job" in label.get_text() for label in axes.figure.axes[0].get_yticklabels())
    shap.plots.beeswarm(explanation, show=False)
    gaps = frame.assign(job=frame.job.mask(frame.index % 3 == 0))
    explanation = shapley.exact(credit, gaps[:12], gaps).to_shap()
    axes = shap.plots.scatter(explanation[:, "job"], show=False)
    assert "(missing)" in [label.get_text() for label in axes.get_xticklabels()]
    shap.plots.scatter(explanation[:, 0], color=explanation, show=False)
    matplotlib.pyplot.close("all")


def test_variants_disagree_on_the_worked_example():
    found = shapley.compare(toy, ROW, BACKGROUND, threshold=1)
    np.testing.assert_allclose(found.values[2], [1.5, 2.5, 0], atol=1e-12)
    assert found.contested_features == [2]
    assert found.leading_features["mean"] == 1
    assert len(found.plot().axes[0].texts) == 24


def test_metrics_of_a_linear_model():
    def f(x):
        return x @ [3.0, 0, 0]

    def explain(x):
        return shapley.exact(f, x, background, variant="zero")

    background = np.random.default_rng(0).normal(size=(50, 3))
    found = shapley.evaluate(explain, f, [[1, 5, 5], [0, 1, 1]], background, perturbations=5)
    np.testing.assert_allclose(found.sparsity, [1, np.nan])
    np.testing.assert_allclose([found.sensitivity, found.contrastivity], 1, atol=0.01)
    # All of the change comes in the first of three steps.
    np.testing.assert_allclose(
        [found.deletion, found.insertion], [[1 / 6, np.nan], [5 / 6, np.nan]]
    )


def test_fidelity():
    found = shapley.fidelity([[4, 0, 1], [1, 1, 1]], [[4, 3, 0], [0, 0, 0]], k=2)
    assert found.relative_error.value == pytest.approx(10**0.5 / 5)
    assert (found.recall.value, found.mse.value) == (0.5, pytest.approx(13 / 6))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": np.zeros((1, 21)), "background": np.zeros((1, 21))}, "at most 20"),
        ({"background": [[0, 0]]}, "3 columns"),
        ({"background": np.zeros((0, 3))}, "must have rows"),
        ({"rows": [[np.inf, 0, 0]]}, "finite or missing"),
        ({"rows": pd.Series([1, 2, 3])}, "iloc"),
        ({"background": pd.DataFrame(BACKGROUND)}, "must be an array"),
        ({"variant": "causal"}, "one of zero"),
        ({"categorical": [5]}, "categorical"),
        ({"f": lambda x: x[:, :2]}, "pick one"),
        ({"f": lambda x: x[:, 0] * np.nan}, "finite numbers"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError, FloatingPointError), match=message):
        shapley.exact(**{"f": toy, "rows": ROW, "background": BACKGROUND} | change)


@pytest.mark.parametrize("table", [np.asarray, pd.DataFrame])
def test_a_narrow_background_does_not_round_the_rows(table):
    def step(rows):
        return (np.asarray(rows, float)[:, 0] > 0.1) * 1.0

    found = shapley.exact(step, table(np.full((1, 2), 0.1)), table(np.eye(2, dtype="float32")))
    assert found.outputs.tolist() == [0]
