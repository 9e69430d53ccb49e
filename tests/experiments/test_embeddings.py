from stanchion.experiments.embeddings._claims import judge_claims


def test_the_quick_run_writes_verdicts_that_follow_its_measurements(quick_run):
    measured = quick_run("embeddings")
    for kept, verdict in [(0.997, "does not hold"), (0.999, "holds")]:
        for row in (row for fold in measured["folds"] for row in fold):
            row["rank1"]["procrustes"][-1] = kept * row["old_rank1"]
        assert judge_claims(measured)[2].verdict == verdict
