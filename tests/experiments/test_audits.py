import json


def test_shapley(quick_run):
    found = quick_run("shapley")
    assert found["amortiser"][0]["test"]["relative_error"]["value"] < 0.25
    assert found["estimators"]["sample"]["error"] < 0.05


def test_saliency(quick_run):
    cup = quick_run("saliency")["photographs"][0]["cup"]
    assert cup["shift"] > max(cup["noise_floor"], cup["control"])


def test_harm(quick_run):
    (results,) = quick_run("harm")["judges"].values()
    assert [(each["harm"] is None) == bool(each["unscored"]) for each in results] == [True] * 4


def test_risk_reward(quick_run, tmp_path):
    (levels,) = quick_run("risk_reward")["model_labelled"].values()
    claims = json.loads((tmp_path / "result.json").read_bytes())["claims"]
    assert (sum(levels.values()), {claim["verdict"] for claim in claims}) == (4, {"not testable"})
