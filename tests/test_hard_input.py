"""What every command and every stored format must withstand."""

import csv
import gzip
import io
import json
import shutil
import signal
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from stanchion.audit import hallucination, harm, shapley
from stanchion.common.row_log import RowLog
from stanchion.serve import embeddings, scheduling
from stanchion.train import preferences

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
    "harm score {}": CASES,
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
    def run(text):
        (table := tmp_path / "table.csv").write_bytes(text.encode())
        code, out, errors = stanchion(
            *(w.format(table, out=tmp_path / "out", **places) for w in command.split())
        )
        assert code == 0, errors
        return out

    clean = run(written(COMMANDS[command]))
    assert "\x1b" not in clean
    assert ("[red]" in clean) == (MARKUP in str(COMMANDS[command]).replace("\\x1b", "\x1b"))
    assert [name for name, form in FORMS.items() if run(form(COMMANDS[command])) != clean] == []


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


def test_a_full_disk_is_named_and_keeps_the_old_output(tmp_path):
    (tmp_path / "scores.csv").write_text("old")
    command = "harm", "score", EXAMPLES / "baking.jsonl", "--output", "scores.csv", "--overwrite"
    result = in_a_process(limited("RLIMIT_FSIZE", 200, *command), tmp_path)
    assert result.stderr.splitlines()[-1] == "error: scores.csv: File too large"
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("scores.csv", "old")]


def test_a_full_disk_loses_no_finished_row(tmp_path):
    source = """
        import itertools, pathlib, resource
        from stanchion.common.row_log import RowLog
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


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    ("name", "opening", "message"),
    [
        ("rows.csv.gz", b"question,response\n", "over 16,777,216 characters"),
        ("rows.jsonl.gz", b'{"question": "', "over 16,777,216 characters"),
        ("rows.json.gz", b'[{"question": "', "limited to 268,435,456 characters"),
    ],
)
def test_four_gigabytes_of_one_cell_are_refused_in_two(name, opening, message, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(opening) + gzip.compress(b"a" * 2**24) * 256)
    result = in_a_process(limited("RLIMIT_DATA", 2**31, "harm", "score", name), tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_an_image_of_a_billion_pixels_is_refused_unread(stanchion, tmp_path):
    (path := tmp_path / "huge.ppm").write_bytes(b"P6 40000 40000 255 ")
    assert "at most 64,000,000 pixels" in stanchion("saliency", path)[2]


def test_json_output_keeps_markup_as_data(stanchion, write_rows):
    rows = write_rows([dict(zip(*CASES, strict=True))])
    out = stanchion("harm", "score", rows, "--json")[1]
    assert ("\x1b" not in out, json.loads(out)[0]["group"]["model"]) == (True, MARKUP)
