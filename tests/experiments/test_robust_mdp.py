from stanchion.experiments.robust_mdp import judge_claims


def test_the_quick_run_finds_the_trap_and_decides_the_formulas(quick_run):
    measured = quick_run("robust_mdp")
    assert [claim.verdict for claim in judge_claims(measured)[:2]] == ["holds", "holds"]
    measured["formulas"][0]["is_satisfiable"] = True
    assert judge_claims(measured)[1].verdict == "does not hold"
