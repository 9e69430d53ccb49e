from stanchion.experiments.safety_recovery._report import OURS, judge_claims


def test_the_quick_run_writes_verdicts_that_follow_its_measurements(quick_run):
    measured = quick_run("safety_recovery")
    methods = measured["runs"][0]["ratios"]["0.5"]
    assert methods[OURS]["caught"]["bare"][0] > 0.9
    for others, verdict in [(0.049, "holds"), (0.051, "does not hold")]:
        methods[OURS] = methods["undefended"] | {"restricted": 0.96, "others": others}
        assert judge_claims(measured)[1].verdict == verdict
