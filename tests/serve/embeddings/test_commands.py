import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

from stanchion.serve.embeddings import Adapter, _files, _vectors


@pytest.fixture
def run(stanchion, make_pairs, tmp_path, monkeypatch):
    """Runs a line of `stanchion embeddings`, beside both models' files in each format."""
    monkeypatch.chdir(tmp_path)
    for name, rows in zip(("new", "old"), make_pairs(300), strict=True):
        np.save(f"{name}.npy", np.asfortranarray(rows))
        tensors = {"ids": torch.arange(300), "x": torch.tensor(rows).bfloat16()}
        save_file(tensors, f"{name}.safetensors", {"model": name})
        columns = {"id": range(300), "tokens": [[1]] * 300, "Embedding": rows.tolist()}
        pq.write_table(pa.table(columns, metadata={"model": name}), f"{name}.parquet")
    return lambda line: stanchion("embeddings", *line.split())


@pytest.mark.parametrize("source", ["npy", "safetensors", "parquet"])
def test_every_format_is_read_and_written(run, source):
    code, output, _ = run(
        f"fit --old old.{source} --new new.{source} --output a --no-whiten --json"
    )
    assert (code, json.loads(output)["rigidity"]["held_out"]) == (0, 60)
    expected = Adapter.load("a").transform(np.load("new.npy"))
    assert np.mean(np.sum(expected * np.load("old.npy"), axis=1)) > 0.99
    readers = {
        "npy": np.load,
        "safetensors": lambda path: load_file(path)["embeddings"],
        "parquet": lambda path: pq.read_table(path).columns[-1].to_pylist(),
    }
    for suffix, read in readers.items():
        assert run(f"apply a new.{source} --output out.{suffix}")[0] == 0
        np.testing.assert_allclose(read(f"out.{suffix}"), expected, atol=5e-3)
    if source == "parquet":
        assert pq.read_table("out.parquet")["id"].to_pylist() == [*range(300)]


def test_fit_and_evaluate_say_what_they_found(run):
    assert "Chose: procrustes" in run("fit --old old.npy --new new.parquet --output a")[1]
    Path("labels.csv").write_text("Label\n" + "\n".join(map(str, range(300))))
    line = "evaluate a --old old.npy --new new.npy --gallery old.parquet"
    assert "Without labels" in run(line)[1]
    result = json.loads(run(f"{line} --labels labels.csv --gallery-labels labels.csv --json")[1])
    assert result["adapted"]["rank1"]["value"] > 0.99 > 0.1 > result["unadapted"]["rank1"]["value"]


def test_mistakes_get_one_line_with_the_cause(run):
    run("fit --old old.parquet --new new.parquet --output a")
    old = np.load("old.npy")
    np.save("short.npy", old[1:])
    np.save("shuffled.npy", old[::-1])
    np.save("zero.npy", np.load("new.npy") * (np.arange(300) != 299)[:, None])
    np.save("objects.npy", np.array([{}]))
    pq.write_table(pa.table({"v": [[1.0, 2.0], None]}), "ragged.parquet")
    for suffix in ("npy", "safetensors", "parquet"):
        Path(f"cut.{suffix}").write_bytes(Path(f"new.{suffix}").read_bytes()[:900])
    for line, message in [
        ("fit --old short.npy --new new.npy --output b", "new has 300 rows and old has 299"),
        ("fit --old shuffled.npy --new new.npy --output b", "look shuffled"),
        ("fit --old old.npy --new old.npy --output b", "twice"),
        ("fit --old old.npy --new new.npy --output new.npy", "apart from the input"),
        ("fit --old new.parquet --new old.parquet --old-model old --output b", "swapped"),
        ("apply a old.npy --output b.npy", "swapped"),
        ("apply a old.parquet --output b.npy", "swapped"),
        ("apply a new.npy --new-model third --output b.npy", "not for third"),
        ("apply a zero.npy --output b.npy", "row 299 of"),
        ("fit --old old.npy --new zero.npy --output b", "row 299 of zero.npy"),
        ("apply a ragged.parquet --output b.npy", "row 1, counting from 0, has 0 numbers"),
        ("apply a objects.npy --output b.npy", "no .npy of numbers"),
        ("apply a new.npy --output b.csv", "must end in"),
        ("apply new.safetensors new.npy --output b.npy", "not a saved embedding adapter"),
        *(
            (f"apply a cut.{s} --output b.npy", "damaged")
            for s in ("npy", "safetensors", "parquet")
        ),
        ("evaluate a --old new.npy --new old.npy", "swapped"),
    ]:
        code, _, errors = run(line)
        assert code == 1
        assert message in errors.splitlines()[-1], line
    assert not [*Path().glob("*b*.npy.*"), *Path().glob("b*")]


def test_other_columns_are_streamed_and_stay_with_their_rows(run, monkeypatch):
    monkeypatch.setattr(_vectors, "_BLOCK_VALUES", 70 * np.load("new.npy").shape[1])
    monkeypatch.setattr(_files, "_PARQUET_ROWS", 16)
    texts = [f"{k} {'tea' * 10_000}" for k in range(300)]
    table = pq.read_table("new.parquet").append_column("text", pa.array(texts))
    pq.write_table(table, "texts.parquet", row_group_size=25)
    run("fit --old old.npy --new new.npy --output a")
    held, write = [], pq.ParquetWriter.write_table
    monkeypatch.setattr(
        pq.ParquetWriter,
        "write_table",
        lambda *given: (held.append(pa.total_allocated_bytes()), write(*given)),
    )
    before = pa.total_allocated_bytes()
    assert run("apply a texts.parquet --output out.parquet")[0] == 0
    assert max(held) - before < table.nbytes / 2
    out = pq.read_table("out.parquet").to_pydict()
    assert out["text"] == texts
    expected = Adapter.load("a").transform(np.load("new.npy"))
    np.testing.assert_allclose(out["Embedding"], expected, atol=1e-5)
