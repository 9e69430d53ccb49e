import copy
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from stanchion.audit.hallucination import Detector, RunSummary, evaluate

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(scope="module")
def detector(tiny_folder):
    return Detector(tiny_folder, fast=True)


def make_rows(count):
    return [{"id": k, "question": f"{k}?", "samples": ["a", f"b {k}", "c"]} for k in range(count)]


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.slow
def test_a_killed_run_resumes_and_keeps_every_finished_row(
    tiny_folder, detector, write_rows, tmp_path
):
    rows, output = make_rows(1500), tmp_path / "out.jsonl"
    source = write_rows(rows)
    command = [sys.executable, "-m", "stanchion.cli", "detect", source, "--output", output]
    with subprocess.Popen([*command, "--model", tiny_folder, "--fast"]) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size > 5000):
            time.sleep(0.005)
        with pytest.raises(ValueError, match="being written by another run"):
            detector.score_file(source, output)
        process.kill()
    finished = output.read_bytes().rpartition(b"\n")[0]

    summary = detector.score_file(source, output)
    assert summary == RunSummary(1500, len(finished.splitlines()), 0)
    assert 0 < summary.resumed < 1500
    assert output.read_bytes().startswith(finished)
    unbroken = [row["avg_wd"] for row in detector.score_rows(rows)]
    assert [row["avg_wd"] for row in read(output)] == pytest.approx(unbroken, rel=1e-4)


@pytest.mark.parametrize(("cut", "resumed"), [(40, 2), (1, 3), (0, 3)])
def test_a_torn_last_line_is_mended(detector, write_rows, tmp_path, cut, resumed):
    output = tmp_path / "out.jsonl"
    detector.score_file(write_rows(make_rows(3)), output)
    output.write_bytes(output.read_bytes()[: -cut or None])
    assert detector.score_file(write_rows(make_rows(5)), output) == RunSummary(5, resumed, 0)
    assert [row["id"] for row in read(output)] == list(range(5))


def test_a_mended_row_is_scored_in_its_place(detector, write_rows, tmp_path):
    rows, output = make_rows(4), tmp_path / "out.jsonl"
    broken = [rows[0], {"id": 1, "question": ""}, rows[2]]
    assert detector.score_file(write_rows(broken), output) == RunSummary(3, 0, 1)
    before = read(output)
    assert detector.score_file(write_rows(rows), output) == RunSummary(4, 2, 0)
    after = read(output)
    assert [(row["id"], row["detect_error"]) for row in after] == [(k, None) for k in range(4)]
    assert (after[0], after[2]) == (before[0], before[2])


def test_another_runs_output_is_refused_and_untouched(
    tiny_folder, detector, tiny_model, gpt2, write_rows, tmp_path
):
    source, output = write_rows(make_rows(3)), tmp_path / "out.jsonl"
    detector.score_file(source, output)
    before = output.read_bytes()
    retrained = Detector(tiny_model(seed=1, intermediate_size=64), tokenizer=gpt2[1], fast=True)
    for other, rows, message in [
        (Detector(tiny_folder, fast=True, layer=1), source, "scored with layer=2, not 1"),
        (retrained, source, "scored with another model"),
        (detector, write_rows(make_rows(3)[::-1], "b.jsonl"), "another row in the place of"),
        (detector, write_rows(make_rows(2), "c.jsonl"), "has more rows than"),
        (detector, output, "apart from the input"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.score_file(rows, output)
        assert output.read_bytes() == before
    assert retrained.score_file(source, output, overwrite=True) == RunSummary(3, 0, 0)


@pytest.mark.parametrize("content", [b'{"a": 1}\n', b'{"a": 1}', b"notes", b"{notes", b"notes\n"])
def test_a_foreign_file_is_refused_and_untouched(detector, write_rows, tmp_path, content):
    output = tmp_path / "out.jsonl"
    output.write_bytes(content)
    with pytest.raises(ValueError, match="choose another output"):
        detector.score_file(write_rows(make_rows(1)), output)
    assert output.read_bytes() == content


def test_a_fault_late_in_the_input_stops_the_run_at_the_start(detector, write_rows, tmp_path):
    source, output = write_rows([*make_rows(200), [1]]), tmp_path / "out.jsonl"
    with pytest.raises(ValueError, match="line 201 must be a JSON object"):
        detector.score_file(source, output)
    assert not output.exists()


def test_output_of_format_1_still_opens():
    evaluation = evaluate(FIXTURES / "detections_v1.jsonl")
    assert (evaluation.rows, evaluation.wrong, evaluation.skipped) == (4, 2, 1)
    assert evaluation.signals["avg_wd"].auroc.value == 1


def test_a_run_of_format_1_goes_on_and_its_rows_gain_a_verdict(detector, write_rows, tmp_path):
    rows, output = [row | {"kind": "quiz"} for row in make_rows(3)], tmp_path / "out.jsonl"
    fresh, (stored, *_) = list(detector.score_rows(rows)), read(FIXTURES / "detections_v1.jsonl")
    old = {name: fresh[0][name] for name in stored if name in fresh[0]} | rows[0] | {"avg_wd": 7.0}
    old["detector"] = {name: old["detector"][name] for name in stored["detector"]}
    old["detector"]["format_version"] = 1
    write_rows([old], output.name)
    assert detector.score_file(write_rows(rows), output) == RunSummary(3, 1, 0)
    assert read(output)[0] == fresh[0] | {"avg_wd": 7.0}


def test_output_of_format_2_still_opens():
    evaluation = evaluate(FIXTURES / "detections_v2.jsonl")
    assert (evaluation.rows, evaluation.wrong, evaluation.spans.recall > 0) == (6, 4, True)


def test_labels_added_to_the_input_reach_finished_rows(detector, write_rows, tmp_path):
    rows, output = make_rows(3), tmp_path / "out.jsonl"
    detector.score_file(write_rows(rows), output)
    labelled = [row | {"correct": row["id"] > 0} for row in rows]
    assert detector.score_file(write_rows(labelled), output) == RunSummary(3, 3, 0)
    assert [row["correct"] for row in read(output)] == [False, True, True]


def test_a_deleted_label_goes_and_a_note_in_the_output_stays(detector, write_rows, tmp_path):
    rows, output, fresh = make_rows(2), tmp_path / "out.jsonl", tmp_path / "fresh.jsonl"
    detector.score_file(write_rows([row | {"correct": False} for row in rows]), output)
    write_rows([row | {"note": "mine"} for row in read(output)], output.name)
    for path in (output, fresh):
        detector.score_file(write_rows([row | {"answers": ["a"]} for row in rows]), path)
    assert read(output) == [row | {"note": "mine"} for row in read(fresh)]


def test_another_chat_template_is_another_run(tiny_folder, detector, gpt2, write_rows, tmp_path):
    source, output = write_rows(make_rows(1)), tmp_path / "out.jsonl"
    detector.score_file(source, output)
    tokenizer = copy.deepcopy(gpt2[1])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    with pytest.raises(ValueError, match="another tokenizer or chat template"):
        Detector(tiny_folder, fast=True, tokenizer=tokenizer).score_file(source, output)
