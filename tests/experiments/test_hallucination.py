import json

from stanchion.experiments.hallucination._claims import judge_claims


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


def test_a_full_run_asks_for_its_data(stanchion, tmp_path):
    code, _, err = stanchion("reproduce", "hallucination", "--output", tmp_path)
    assert code == 1
    assert "--data must name a folder that holds sac3_nq" in err
