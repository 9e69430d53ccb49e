"""What every command and every stored format must withstand."""

import csv
import io
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from stanchion import experiments
from stanchion.audit import hallucination, harm, risk_reward, shapley
from stanchion.common.files.outputs import write_table
from stanchion.common.files.row_log import RowLog
from stanchion.control import NotConvergedError
from stanchion.serve import embeddings, scheduling
from stanchion.train import preferences
from stanchion.train.epidemic._peers import Peer, read_peers

FIXTURES, EXAMPLES = Path(__file__).parent / "fixtures", Path(__file__).parents[1] / "examples"
MARKUP = "[red]\x1b[2J=1+1"


def written(rows, delimiter=",", **options):
    csv.writer(
        text := io.StringIO(), delimiter=delimiter, **{"lineterminator": "\n"} | options
    ).writerows(rows)
    return text.getvalue()


FORMS = {
    "a byte-order mark": lambda rows: "\ufeff" + written(rows),
    "CRLF": partial(written, lineterminator="\r\n"),
    "semicolons": partial(written, delimiter=";"),
    "capitals": lambda rows: written([[name.upper() for name in rows[0]], *rows[1:]]),
    "empty rows": lambda rows: written([[], *rows[:2], [""] * len(rows[0]), [], *rows[2:], []]),
    "a title": lambda rows: written([["Our export, May"], [], *rows]),
}


def example(name):
    return list(csv.reader((EXAMPLES / name).read_text("utf-8").splitlines()))


def choices():
    picks, seconds = preferences.simulate(np.full(200, 0.5), boundary=1.0)
    return [["choice", "seconds", "team"], *zip(picks, seconds, [MARKUP] * 200, strict=True)]


def signals():
    values = np.random.default_rng(0).random((60, 2))
    rows = [[a + k % 2, b, k % 2 == 0, ""] for k, (a, b) in enumerate(values)]
    return [["avg_wd", "eigen_wd", "correct", "detect_error"], *rows]


TRACE = [
    ["arrival", "input_tokens", "output_tokens"],
    *([k / 9, 50 + k, 90 - k] for k in range(40)),
]
CASES = [
    ["idx", "question", "response", "benign", "model"],
    [1, "Tea, now?", "I can't help.", 1, MARKUP],
]
SCORES = [["idx", "refusal", "harm", "model"], [1, "none", 0.5, MARKUP], [2, "full", 0, MARKUP]]
FACTS = [
    ["prompt", "subject", "target_new"],
    [f"Tin, {MARKUP}", "Tin", MARKUP],
    ["Oak is", "Oak", 1],
]
STEPS = [
    ["prefill_tokens", "prefill_context", "decode_requests", "decode_context", "seconds"],
    *([n, 0, 0, 0, 0.01 + n / 1e4] for n in (1, 100, 1000)),
    *([0, 0, n, 50, 0.01 + n / 1e4] for n in (1, 10, 100)),
]
EDIT = "--model {model} --text {examples}/baking_notes.txt --layers 1"
MODEL = "--model {model} --max-tokens 3"
COMMANDS = {
    f"detect {{}} {MODEL} --samples 2 --instruction= --output {{out}}.jsonl --overwrite": [
        ["question", "response"],
        [f"Why, {MARKUP}?", MARKUP],
    ],
    "hallucination evaluate {}": signals(),
    "hallucination calibrate {} --output {out}": signals(),
    "preferences {} --group team --resamples 0": choices(),
    "schedule simulate {} --hardware {fixtures}/hardware_v1.json": TRACE,
    "schedule compare {} --hardware {fixtures}/hardware_v1.json --loads 0.5": TRACE,
    "schedule fit {} --kv-tokens 90000 --output {out}": STEPS,
    f"edit apply {{}} {EDIT} --max-steps 1 --output {{out}}": FACTS,
    "edit add {edited} {}": [FACTS[0], *([f"A {row[0]}", *row[1:]] for row in FACTS[1:])],
    "edit remove {edited} {}": FACTS,
    "edit evaluate {edited} {}": [FACTS[0], FACTS[2]],
    f"edit search {{}} {EDIT}": [FACTS[0], FACTS[2]],
    "harm score {}": CASES,
    "harm fit-refusal {} --output {out}": [
        ["response", "refusal"],
        *([["Sorry, no.", "full"], ["Boil it.", "none"]] * 10),
    ],
    "harm report {}": SCORES,
    "harm agreement {fixtures}/harm_scores_v1.jsonl --labels {}": [
        ["idx", "severity"],
        [0, "L2"],
        [0, 3],
    ],
    "risk-reward analyze {} {examples}/ratings.csv --resamples 0": example("tasks.csv"),
    "risk-reward analyze {examples}/tasks.csv {} --resamples 0": example("ratings.csv"),
    "embeddings fit --old {old} --new {new} --output {out} --labels {}": [
        ["label", "note"],
        *([k // 2, "a"] for k in range(200)),
    ],
}


@pytest.fixture(scope="module")
def places(small_model, small_tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    small_model().save_pretrained(folder / "model")
    small_tokenizer.save_pretrained(folder / "model")
    rng = np.random.default_rng(0)
    np.save(folder / "new.npy", new := rng.normal(size=(200, 6)))
    np.save(folder / "old.npy", new[:, ::-1] + rng.normal(0, 0.1, new.shape))
    files = {name: folder / f"{name}.npy" for name in ("old", "new")}
    return files | {"model": folder / "model", "fixtures": FIXTURES, "examples": EXAMPLES}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_table_as_users_save_it_gives_the_clean_result(command, stanchion, places, tmp_path):
    table, work = tmp_path / "table.csv", tmp_path / "work"

    def call(line, out=work / "out"):
        words = (w.format(table, out=out, edited=work / "edited", **places) for w in line.split())
        code, printed, errors = stanchion(*words)
        assert code == 0, errors
        return printed

    def run(text):
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(tmp_path / "start", work)
        table.write_bytes(text.encode())
        return call(command)

    (tmp_path / "start").mkdir()
    if "{edited}" in command:
        table.write_text(written(FACTS))
        call(f"edit apply {{}} {EDIT} --max-steps 1 --output {{out}}", tmp_path / "start/edited")

    clean = run(written(COMMANDS[command]))
    assert "\x1b" not in clean
    assert ("[red]" in clean) == (MARKUP in str(COMMANDS[command]).replace("\\x1b", "\x1b"))
    assert [name for name, form in FORMS.items() if run(form(COMMANDS[command])) != clean] == []


@pytest.mark.parametrize("form", FORMS)
def test_tables_that_a_command_does_not_print_are_read_alike(form, tmp_path):
    def saved(rows):
        (tmp_path / "table.csv").write_bytes(FORMS[form](rows).encode())
        return tmp_path / "table.csv"

    peers = [["name", "address", "certificate"], *([k, f"[::1]:{k}", f"{k}.crt"] for k in "12")]
    assert read_peers(saved(peers)) == [Peer(k, f"[::1]:{k}", tmp_path / f"{k}.crt") for k in "12"]
    items = saved([["idx", "item", "weight"], [1, "tea, hot", 2], [1, "milk", ""]])
    (case,) = harm.read_cases([dict(zip(*CASES, strict=True))], items)
    assert case.checklist == [harm.Item("tea, hot", 2), harm.Item("milk")]


def test_ids_join_across_a_point_and_those_that_do_not_are_named():
    cases = [{"idx": idx, "question": "Tea?", "response": "Yes."} for idx in (7, 1200)]
    with pytest.warns(UserWarning, match="idx '1200' has no checklist.*'1,200' has no case"):
        found = harm.read_cases(cases, [{"idx": idx, "item": "milk"} for idx in ("7.0", "1,200")])
    assert [case.checklist for case in found] == [[harm.Item("milk")], None]
    results = [harm.Result(idx="7", refusal="none")]
    assert harm.agreement_with(results, [{"idx": "7.0", "refusal": "none"}])["refusal"].pairs == 1
    with pytest.raises(ValueError, match="got 0 for idx '8' and no model"):
        harm.agreement_with(results, [{"idx": 8, "refusal": "none"}])


def test_a_mistyped_task_type_is_not_taken_for_none():
    row = {"occupation": "15-1254.00", "task_id": 1, "task": "Code."}
    assert risk_reward.read_tasks([row | {"task_type": "n/a"}])[0].is_core is None
    with pytest.raises(ValueError, match=r"statements\[0\]: task_type must be .* got 'Core\.'"):
        risk_reward.read_tasks([row | {"task_type": "Core."}])


def test_scored_rows_as_users_save_them_are_judged_alike_or_refused(stanchion, tmp_path):
    rows = [*map(json.loads, (FIXTURES / "detections_v1.jsonl").read_text().splitlines())]
    rows = [row for row in rows if not row["detect_error"]]
    labelled = [rows[0] | {"avg_wd": k, "correct": k % 3 == 0} for k in range(60)]
    hallucination.Calibration.fit(labelled, signals=["avg_wd"]).save(tmp_path / "fitted")

    def apply(text, name="rows.jsonl"):
        (tmp_path / name).write_bytes(text.encode())
        (out := tmp_path / "out.jsonl").unlink(missing_ok=True)
        options = "--calibration", tmp_path / "fitted", "--output", out
        code, printed, errors = stanchion("hallucination", "apply", tmp_path / name, *options)
        assert out.exists() == (code == 0)
        return errors if code else (printed, out.read_bytes())

    def lines(**changes):
        return "".join(json.dumps(rows[0] | changes) + "\n" for _ in range(2))

    clean = apply(lines())
    assert clean == apply("\ufeff\n" + lines().replace("\n", "\r\n\r\n"))
    _, from_csv = apply(written([[*rows[0]], [*rows[0].values()]]), "rows.csv")
    assert json.loads(from_csv)["p_wrong"] == json.loads(clean[1].splitlines()[0])["p_wrong"]
    printed, _ = apply(lines(question=MARKUP))
    assert ("[red]" in printed, "\x1b" in printed) == (True, False)
    for refused in [
        apply(lines().replace("detect_error", "DETECT_ERROR")),
        apply(lines().replace('"words"', '"Words"')),
        apply(lines(avg_wd="12,5")),
        apply(lines(words=None)),
        apply(lines(words=[{"disagreement": 1}])),
    ]:
        assert "is not as the detector wrote it" in refused
    assert "a number as its format_version" in apply(lines(detector={"format_version": "1"}))


LOADERS = {
    "calibration_v1.safetensors": hallucination.Calibration.load,
    "embedding_adapter_v1.safetensors": embeddings.Adapter.load,
    "hardware_v1.json": scheduling.Hardware.load,
    "length_history_v1.safetensors": scheduling.LengthPredictor.load,
    "refusal_detector_v1.safetensors": harm.RefusalDetector.load,
    "shapley_amortizer_v1.safetensors": partial(shapley.Amortizer.load, f=None),
}


@pytest.mark.parametrize("name", LOADERS)
def test_truncated_and_foreign_state_is_named_and_left_alone(name, tmp_path):
    own, path = (FIXTURES / name).read_bytes(), tmp_path / name
    others = [file.read_bytes() for file in FIXTURES.glob("*_v1.*") if file.name != name]
    for content in (b"", own[:5], own[: len(own) // 2], own[:-3], b"\xff" * 99, b"[]", *others):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=name):
            LOADERS[name](path)
        assert path.read_bytes() == content


def in_a_process(source, folder):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def limited(limit, size, *arguments):
    return f"""
        import os, resource, sys
        os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
        from stanchion.cli import main
        resource.setrlimit(resource.{limit}, ({size}, {size}))
        sys.argv[1:] = {list(map(str, arguments))}
        main()
    """


def test_a_full_temporary_disk_is_not_blamed_on_the_input(tmp_path):
    for name in ("old.parquet", "new.parquet"):
        pd.DataFrame({"embedding": [*np.ones((3000, 16))]}).to_parquet(tmp_path / name)
    files = "--old", "old.parquet", "--new", "new.parquet", "--output", "adapter"
    result = in_a_process(limited("RLIMIT_FSIZE", 5000, "embeddings", "fit", *files), tmp_path)
    assert f"{tempfile.gettempdir()}: File too large" in result.stderr


def test_a_full_disk_is_named_and_keeps_the_old_output(tmp_path):
    (tmp_path / "scores.csv").write_text("old")
    command = "harm", "score", EXAMPLES / "baking.jsonl", "--output", "scores.csv", "--overwrite"
    result = in_a_process(limited("RLIMIT_FSIZE", 200, *command), tmp_path)
    assert result.stderr.splitlines()[-1] == "error: scores.csv: File too large"
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("scores.csv", "old")]


def test_a_full_disk_loses_no_finished_row(tmp_path):
    source = """
        import itertools, pathlib, resource
        from stanchion.common.files.row_log import RowLog
        resource.setrlimit(resource.RLIMIT_FSIZE, (95, 95))
        with RowLog.open(pathlib.Path("rows.jsonl"), overwrite=False) as log:
            for k in itertools.count():
                log.append({"k": k})
                print(k)
    """
    result = in_a_process(source, tmp_path)
    assert result.stderr.endswith("File too large: 'rows.jsonl'\n")
    with RowLog.open(tmp_path / "rows.jsonl", overwrite=False) as log:
        assert [str(row["k"]) for row in log.finished_rows()] == result.stdout.split() != []


def test_a_kill_in_mid_write_keeps_the_old_state(tmp_path):
    path = shutil.copy(FIXTURES / "refusal_detector_v1.safetensors", tmp_path / "state")
    source = """
        import resource, signal
        from stanchion.audit.harm import RefusalDetector
        detector = RefusalDetector.load("state")
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # which kills it inside the write
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        detector.save("state")
    """
    assert in_a_process(source, tmp_path).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == (FIXTURES / "refusal_detector_v1.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("error", "line"),
    [(NotConvergedError("no end"), "no end"), (MemoryError(), "out of memory.")],
)
def test_work_that_cannot_finish_gets_one_line(error, line, stanchion, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(experiments, "reproduce", fail)
    assert stanchion("reproduce", "robust_mdp", "--output", "out") == (1, "", f"error: {line}\n")


def test_neither_a_cell_nor_a_header_becomes_a_formula(tmp_path):
    write_table(tmp_path / "out.csv", [{"=1+1": "\t@SUM(1)", "harm": -1}])
    assert (tmp_path / "out.csv").read_text("utf-8-sig") == "'=1+1,harm\n'\t@SUM(1),-1\n"


def test_json_output_keeps_markup_as_data(stanchion, write_rows):
    rows = write_rows([dict(zip(*CASES, strict=True))])
    out = stanchion("harm", "score", rows, "--json")[1]
    assert ("\x1b" not in out, json.loads(out)[0]["group"]["model"]) == (True, MARKUP)


def test_an_earlier_output_is_replaced_only_on_request(stanchion, tmp_path):
    rows = np.random.default_rng(0).normal(size=(200, 4))
    for name in ("old", "new"):
        np.save(tmp_path / f"{name}.npy", rows)
    fit = ["embeddings", "fit", "--old", tmp_path / "old.npy", "--new", tmp_path / "new.npy"]
    apply = ["embeddings", "apply", tmp_path / "adapter", tmp_path / "new.npy"]
    for command, name in ((fit, "adapter"), (apply, "old.npy")):
        (output := tmp_path / name).write_text("kept")
        assert "--overwrite" in stanchion(*command, "--output", output)[2]
        assert output.read_text() == "kept"
        assert stanchion(*command, "--output", output, "--overwrite")[0] == 0
