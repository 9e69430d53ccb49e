from stanchion.experiments.epidemic._claims import judge_claims


def test_the_quick_run_writes_verdicts_that_follow_its_measurements(quick_run):
    measured = quick_run("epidemic")
    for gap, verdict in [(0.019, "holds"), (0.021, "does not hold")]:
        for method, seeds in [(m, s) for m, r in measured["runs"].items() for s in r.values()]:
            for run in seeds:
                run["mean"] = 0.9 + gap * (method == "all-to-all")
        assert judge_claims(measured)[1].verdict == verdict
