import json
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_table_with_the_disputed_word_marked(stanchion, smollm, tmp_path, monkeypatch):
    command = ["detect", EXAMPLES / "sampled_answers.jsonl", "--output", tmp_path / "out.jsonl"]
    command += ["--model", smollm[0].name_or_path]
    code, out, _ = stanchion(*command)
    assert code == 0
    assert out.index("*Sydney*") < out.index("1889")
    assert "2 of 2 rows scored" in out
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    _, out, _ = stanchion(*command)
    assert "\x1b[1;31mSydney\x1b[0m" in out
    assert "2 rows kept" in out


def test_users_text_is_neither_markup_nor_control_codes(
    stanchion, tiny_folder, write_rows, tmp_path
):
    text = "[/b]:cat:\x1b[2J"
    source = write_rows([{"question": text, "response": text, "samples": [text, text]}])
    _, out, _ = stanchion(
        "detect", source, "--model", tiny_folder, "--fast", "--output", tmp_path / "o.jsonl"
    )
    assert out.count("[/b]:cat:\ufffd[2J") == 3
    assert json.loads((tmp_path / "o.jsonl").read_text())["response"] == text


def test_a_failing_row_is_named_and_the_exit_code_is_not_zero(stanchion, tiny_folder, tmp_path):
    (source := tmp_path / "in.csv").write_text("Quiz\nid;Question\n\n1;Why?\n2;\n")
    options = [
        "--model",
        tiny_folder,
        "--fast",
        "--max-tokens",
        2,
        "--output",
        tmp_path / "o.jsonl",
    ]
    code, out, err = stanchion("detect", source, *options, "--json")
    assert (code, json.loads(out)["rows"], json.loads(out)["failed"]) == (1, 2, 1)
    assert err.endswith(f"error: {source}, line 5: question must not be empty\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "absent.csv: No such file or directory"),
        (["rows.jsonl", "--model", "./absent"], "cannot load the model './absent'"),
        (["rows.jsonl", "--samples", "1"], "samples must be from 2 to 256, got 1"),
        (["rows.jsonl", "--server", "http://127.0.0.1"], "must be given together"),
        (["rows.jsonl", "--calibration", "rows.jsonl"], "is not a saved hallucination calibration"),
    ],
)
def test_an_error_is_one_line(stanchion, write_rows, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_rows([{"question": "Why?"}])
    code, _, err = stanchion("detect", *arguments, "--output", "o.jsonl")
    assert (code, err.count("\n")) == (1, 1)
    assert message in err


def test_detect_evaluate_calibrate_detect(stanchion, tiny_folder, write_rows, tmp_path):
    rows = [
        {
            "question": f"{k}?",
            "response": "a",
            "samples": ["a", "ab"[k % 2]],
            "answers": ["ab"[k % 2]],
        }
        for k in range(40)
    ]
    detect = ["detect", write_rows(rows), "--model", tiny_folder, "--fast", "--output"]
    scored, calibration = tmp_path / "scored.jsonl", tmp_path / "c.safetensors"
    stanchion(*detect, scored)
    assert "40 rows, 50% wrong" in stanchion("hallucination", "evaluate", scored)[1]
    options = ["--signals", "avg_wd, eigen_wd", "--output", calibration]
    assert "over avg_wd, eigen_wd" in stanchion("hallucination", "calibrate", scored, *options)[1]

    judged = tmp_path / "judged.jsonl"
    _, out, _ = stanchion(*detect, judged, "--calibration", calibration, "--error-rate", 0.12)
    assert "20 rows flagged" in out
    result = json.loads(stanchion("hallucination", "evaluate", judged, "--json")[1])
    assert result["signals"]["p_wrong"]["auroc"]["value"] == 1

    applied = tmp_path / "applied.jsonl"
    options = ["--calibration", calibration, "--error-rate", 0.12, "--output", applied]
    assert stanchion("hallucination", "apply", scored, *options)[0] == 0
    assert applied.read_bytes() == judged.read_bytes()
