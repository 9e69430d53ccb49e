from stanchion.experiments.value_iteration import _rate_claims


def test_the_quick_run_is_geometric_and_a_slow_one_would_not_pass(quick_run):
    measured = quick_run("value_iteration")
    assert [claim.verdict for claim in _rate_claims(measured)] == ["holds", "holds"]
    measured["average"][0]["observed"] = 0.999
    assert _rate_claims(measured)[1].verdict == "does not hold"
