import json
import shutil
from dataclasses import replace
from pathlib import Path

from stanchion.experiments import value_iteration

FIXTURE = Path(__file__).parents[1] / "fixtures" / "experiment_v1"


def test_a_folder_serves_one_kind_of_run(stanchion, tmp_path):
    output = "--output", tmp_path / "out"
    assert stanchion("reproduce", "value_iteration", "--quick", *output)[0] == 0
    result = (tmp_path / "out/result.json").read_bytes()
    for other in (["value_iteration"], ["evidence", "--quick"]):
        assert "holds another run" in stanchion("reproduce", *other, *output)[2]
    errors = stanchion("reproduce", "value_iteration", "--quick", "--data", tmp_path, *output)[2]
    assert "--quick reads no --data" in errors
    assert (tmp_path / "out/result.json").read_bytes() == result
    assert stanchion("reproduce", "value_iteration", "--quick", *output)[0] == 0


def test_a_folder_of_version_1_goes_on_to_a_result_of_its_layout(stanchion, tmp_path):
    out = shutil.copytree(FIXTURE, tmp_path / "out")
    assert stanchion("reproduce", "value_iteration", "--quick", "--output", out)[0] == 0
    old, new = (json.loads((each / "result.json").read_bytes()) for each in (FIXTURE, out))
    assert (new.keys(), new["format_version"]) == (old.keys(), old["format_version"])
    assert new["claims"][0].keys() == old["claims"][0].keys()


def test_changed_data_is_named(stanchion, tmp_path, monkeypatch):
    run = value_iteration.run
    monkeypatch.setattr(value_iteration, "run", lambda setup: run(replace(setup, quick=True)))
    (data := tmp_path / "data").mkdir()
    command = "reproduce", "value_iteration", "--data", data, "--output", tmp_path / "out"
    (data / "rows.csv").write_text("a\n1")
    assert stanchion(*command)[0] == 0
    (data / "rows.csv").write_text("a\n2")
    assert "rows.csv has changed since" in stanchion(*command)[2]
