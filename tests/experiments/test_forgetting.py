import numpy as np

from stanchion.experiments.forgetting._report import judge_claims, over_seeds


def test_the_quick_run_writes_verdicts_that_follow_its_measurements(quick_run):
    measured = quick_run("forgetting")
    assert over_seeds(measured["encoder"]["frozen backbone"], "spectral").bwt == 0
    for lost, verdict in [(49, "does not hold"), (51, "holds")]:
        for run in measured["encoder"]["sequential"]:
            run["head"], run["probe"] = lost * np.eye(3), np.full((3, 3), 90)
        assert judge_claims(measured)[0].verdict == verdict
