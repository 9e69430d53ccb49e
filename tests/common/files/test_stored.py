import datetime
import json

import numpy as np
import pytest
import safetensors.numpy

from stanchion.common.files.row_log import RowLog
from stanchion.common.files.stored import load_state, replace_atomically, save_state, to_json


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "state").write_bytes(b"old")
    with pytest.raises(TypeError), replace_atomically(path) as file:
        file.writelines([b"new", None])
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("state", b"old")]


def test_foreign_and_newer_state_is_refused(tmp_path):
    path = tmp_path / "state"
    save_state(path, "thing", 2, {}, {"a": np.arange(6)[::2]})
    assert load_state(path, "thing", 2)[1]["a"].tolist() == [0, 2, 4]
    with pytest.raises(ValueError, match="has format version 2"):
        load_state(path, "thing", 1)
    safetensors.numpy.save_file({"a": np.zeros(1)}, path)
    with pytest.raises(ValueError, match="is not a saved thing"):
        load_state(path, "thing", 2)


def test_any_cell_becomes_strict_json():
    cells = [np.float32(0.5), float("nan"), float("inf"), datetime.date(2020, 1, 2), "é\ud800"]
    assert json.loads(to_json(cells).decode()) == [0.5, None, "inf", "2020-01-02", "é\ud800"]


def test_rows_redone_before_a_kill_are_merged_on_opening(tmp_path):
    (path := tmp_path / "out.jsonl").write_text('{"a": 0}\n{"a": 1}\n{"a": 2}\n')
    RowLog(path).replace(1, {"a": "redone"})
    with (tmp_path / ".out.jsonl.redone").open("a") as journal:
        journal.write('2 {"a": "to')
    with RowLog.open(path, overwrite=False) as log:
        assert [row["a"] for row in log.finished_rows()] == [0, "redone", 2]


def test_a_replaced_file_keeps_its_link_and_its_permissions(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    with replace_atomically(link) as file:
        file.write(b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (
        True,
        b"new",
        0o600,
    )
