from stanchion.experiments.safe_lqr._report import excess


def test_only_the_unconstrained_policies_break_constraints(quick_run):
    (case,) = quick_run("safe_lqr").values()
    broken = {name: run["training_violations"] > 0 for name, run in case["runs"][0].items()}
    assert broken == {"truncated": False, "clipped Gaussian": False, "Lagrangian": True}
    assert [name for name, run in case["fixed"].items() if run["violations"]] == ["Riccati"]
    assert excess(case) < 0.01
