import multiprocessing
import os
import tempfile
from contextlib import suppress

import pytest

from stanchion.common.files.locks import write_lock


def test_a_lock_holds_across_temporary_folders_and_leaves_nothing(tmp_path, monkeypatch):
    with write_lock(path := tmp_path / "new" / "out"):
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        with pytest.raises(ValueError, match="being written by another run"), write_lock(path):
            pass
    assert list(tmp_path.iterdir()) == []


def count_up(path):
    done = 0
    while done < 100:
        with suppress(ValueError), write_lock(path):
            path.write_text(str(int(path.read_text()) + 1))
            done += 1


def die_with_it(path):
    with write_lock(path):
        os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_removing_the_lock_file_never_lets_two_in(tmp_path):
    (path := tmp_path / "count").write_text("0")
    for jobs in ([die_with_it], [count_up] * 3):
        runs = [multiprocessing.get_context("fork").Process(target=j, args=[path]) for j in jobs]
        for run in runs:
            run.start()
        for run in runs:
            run.join(60)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("300", [path])


def test_a_command_holds_its_output_from_the_start(stanchion, tmp_path):
    with write_lock(output := tmp_path / "out.npy"):
        errors = stanchion("embeddings", "apply", "adapter", "new.npy", "--output", output)[2]
    assert "being written by another run" in errors
