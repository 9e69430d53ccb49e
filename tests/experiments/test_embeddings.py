import json

from stanchion.experiments.embeddings._claims import judge_claims


def test_the_quick_run_writes_verdicts_that_follow_its_measurements(stanchion, tmp_path):
    assert stanchion("reproduce", "embeddings", "--quick", "--output", tmp_path)[0] == 0
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    measured = json.loads((tmp_path / "result.json").read_bytes())["measurements"]
    for kept, verdict in [(0.997, "does not hold"), (0.999, "holds")]:
        for row in (row for fold in measured["folds"] for row in fold):
            row["rank1"]["procrustes"][-1] = kept * row["old_rank1"]
        assert judge_claims(measured)[2].verdict == verdict
