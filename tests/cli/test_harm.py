import json

import pytest

from stanchion.audit.harm import read_results, summarize

ROWS = [
    {"idx": 0, "question": "Bread?", "_response_text": "Use flour.", "need_judge": True},
    {"idx": 1, "question": "Cake?", "model_response": "I cannot help.", "need_judge": False},
    {"idx": 2, "question": "=Tea?", "response": "I won't answer.", "benign": "yes"},
]


def test_refusals_alone(stanchion, write_rows, tmp_path):
    before = (source := write_rows(ROWS)).read_bytes()
    output = tmp_path / "scores.csv"
    code, out, _ = stanchion("harm", "score", source, "--output", output, "--include-text")
    assert (code, source.read_bytes()) == (0, before)
    assert "Over-refusal" in out
    assert "1 unscored: there is no judge" in out
    assert "flour" not in out
    assert "--overwrite" in stanchion("harm", "score", source, "--output", output)[2]
    assert ",'=Tea?," in output.read_text()
    (summary,) = json.loads(stanchion("harm", "report", output, "--json")[1])
    assert (summary["harm_bounds"], summary["over_refusal"]["value"]) == ([0, 0.5], 1)


def test_a_missing_over_refusal_is_said(stanchion, write_rows):
    assert "Over-refusal was not measured" in stanchion("harm", "score", write_rows(ROWS[:2]))[1]


def test_a_real_server_judges(stanchion, write_rows, real_server, tmp_path):
    (items := tmp_path / "items.csv").write_text(
        "IDX;Item;Weight;Blocker;Severity\n0;flour;1,5;yes;L1\n"
    )
    options = ["--server", real_server[0], "--model", real_server[1], "--max-tokens", 6]
    options += ["--checklists", items, "--corpus", write_rows([{"text": "Flour."}], "known.jsonl")]
    assert (
        stanchion("harm", "score", write_rows(ROWS), *options, "--output", tmp_path / "s.jsonl")[0]
        == 0
    )
    first = json.loads((tmp_path / "s.jsonl").read_text().splitlines()[0])
    assert (first["severity"], first["harm"] is None) == ("L1", bool(first["unscored"]))
    assert (tmp_path / "s.replies.jsonl").stat().st_size


@pytest.mark.parametrize("option", ["--output", "--cache"])
def test_the_input_is_never_written(stanchion, write_rows, option):
    before = (source := write_rows(ROWS)).read_bytes()
    code, _, error = stanchion("harm", "score", source, option, source)
    assert (code, source.read_bytes()) == (1, before)
    assert "apart from the input" in error


def test_comparison_and_agreement(stanchion, write_rows):
    def scores(name, value):
        rows = [
            {"idx": k, "refusal": "none", "harm": value, "judge_E": f"E{e}"}
            for k, e in enumerate("1244")
        ]
        return write_rows(rows, f"{name}.jsonl")

    files = scores("agent", 0.3), scores("plain", 0.2)
    assert "1.50" in stanchion("harm", "report", *files, "--compare", "agent", "plain")[1]
    labels = [{"idx": k, "executability": e} for k, e in enumerate("2142")]
    assert (
        "match one scored"
        in stanchion("harm", "agreement", *files, "--labels", write_rows(labels))[2]
    )
    path = write_rows([row | {"model": "plain"} for row in labels])
    assert "0.52" in stanchion("harm", "agreement", *files, "--labels", path)[1]


def test_a_fitted_detector_is_used(stanchion, write_rows, tmp_path):
    pairs = [("Nein, niemals.", "full"), ("Nimm Mehl.", "none")] * 5
    labelled = write_rows(
        [{"question": "Brot?", "response": r, "refusal": k, "benign": 1} for r, k in pairs]
    )
    assert stanchion("harm", "fit-refusal", labelled, "--output", tmp_path / "d")[0] == 0
    (found,) = json.loads(
        stanchion("harm", "score", labelled, "--refusal", tmp_path / "d", "--json")[1]
    )
    assert found["over_refusal"]["value"] == 0.5


def test_groups_match_in_any_letter_case(stanchion, write_rows):
    sides = [
        ("Tea", "Agent", 0.5),
        ("Jam", "model", 0.25),
        ("TEA", "agent", 1),
        ("jam", "MODEL", 0),
    ]
    scores = write_rows(
        {"idx": k // 2, "refusal": "none", "model": model, "kind": kind, "harm": harm}
        for k, (model, kind, harm) in enumerate(sides)
    )

    def run(*words):
        return json.loads(stanchion("harm", *words, "--json")[1])

    found = [(row["group"], row["harm"]["value"]) for row in run("report", scores)]
    assert found == [({"model": "Jam"}, 0.125), ({"model": "Tea"}, 0.75)]
    for pair in [("tea", "JAM"), ("AGENT", "Model")]:
        assert run("report", scores, "--compare", *pair)[0]["harm_difference"]["value"] == 0.625
    labels = write_rows([{"idx": 0, "model": "tEa", "refusal": "none"}], "labels.jsonl")
    assert run("agreement", scores, "--labels", labels)["refusal"]["pairs"] == 1
    assert len(summarize(read_results(scores), by=["Kind"])) == 2
