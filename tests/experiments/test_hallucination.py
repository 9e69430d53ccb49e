import json
from dataclasses import replace

import numpy as np

from stanchion.audit.hallucination.checking.heads import Heads, tree_sums
from stanchion.audit.hallucination.checking.measuring import Case, measure
from stanchion.experiments.hallucination import _fitting
from stanchion.experiments.hallucination._claims import judge_claims
from stanchion.experiments.hallucination._examples import Example
from stanchion.experiments.hallucination._measures import measures
from stanchion.experiments.hallucination._rewordings import rewordings
from stanchion.experiments.hallucination._scorers import Scored, by_fitted_heads, cross_validated


def test_quick_run(stanchion, tmp_path):
    code, out, _ = stanchion("reproduce", "hallucination", "--quick", "--output", tmp_path)
    assert code == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert {tuple(c) for c in result["claims"]} == {("claim", "paper", "measured", "verdict")}
    assert result["claims"][0]["verdict"] == "holds"
    assert "not testable" in out
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")

    # The verdicts follow the measurements.
    sets = result["measurements"]["sets"]
    sets["Quiz"]["signals"]["avg_wd"]["auroc"]["low"] = 0.49
    sets["Quiz"]["signals"]["avg_wd"]["differences"]["token_entropy"]["value"] = -0.2
    verdicts = [claim.verdict for claim in judge_claims(sets, "")]
    assert verdicts[:3] == ["does not hold", result["claims"][1]["verdict"], "does not hold"]
    risks = result["measurements"]["risk"]
    for change in ("number", "name", "negation"):
        name = f"made up, {change} AUROC"
        assert risks["default"][name] > max(0.9, risks["word counting"][name])


def test_heads_are_fitted_stored_and_scored_on_unseen_sources(tmp_path):
    examples = [replace(each, task="qa", spans=((0, 99),) * each.wrong) for each in rewordings()]
    examples += [
        Example(
            "SAC3", str(k), Case("When?", f"In {k}.", (), (f"In {k + k % 2}.",) * 3), k % 2 == 1
        )
        for k in range(40)
    ]
    items = [(each, measure(each.case, None)) for each in examples * 4]
    found = measures([*zip(examples * 4, cross_validated(items, by_fitted_heads), strict=True)])
    assert found["qa AUROC"] > 0.8
    assert found["SAC3 AUROC"] == 1
    (fitted := _fitting.fit(items)).save(tmp_path / "heads", "")
    assert Heads.load(tmp_path / "heads").digest() == fitted.digest()

    def by_memory(seen):
        return lambda example, _: Scored(any(e.source == example.source for e, _ in seen), [])

    assert not any(each.risk for each in cross_validated(items, by_memory))


def test_stored_trees_equal_scikit_learns():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2000, 60)).astype(np.float32)
    model = _fitting._boosted(
        inputs, inputs[:, 0] + inputs[:, 2] ** 2 > 1, np.ones(2000), _fitting.DEFAULT
    )
    found = tree_sums(inputs, **_fitting._full_trees(model))
    np.testing.assert_allclose(found, model.decision_function(inputs), atol=1e-6)


def test_span_f1_counts_characters():
    example = Example("qa", "a", Case("", "x" * 20), True, ((0, 6), (4, 10)))
    clean = (replace(example, wrong=False, spans=()), Scored(0, [], [(0, 2)]))
    assert measures([(example, Scored(1, [], [(5, 15)])), clean])["span F1"] == 2 * 5 / (10 + 12)


def test_a_full_run_asks_for_its_data(stanchion, tmp_path):
    code, _, err = stanchion("reproduce", "hallucination", "--output", tmp_path)
    assert code == 1
    assert "--data must name a folder that holds sac3_nq" in err
