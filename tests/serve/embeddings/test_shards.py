import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stanchion import Cluster
from stanchion.serve.embeddings import Adapter

RNG = np.random.default_rng(0)
NEW = RNG.normal(size=(1800, 8)).astype(np.float32)
OLD = NEW @ np.linalg.qr(RNG.normal(size=(8, 8)))[0] + 0.1 * RNG.normal(size=NEW.shape)


def write(path, rows, model=None):
    path.parent.mkdir(exist_ok=True)
    column = pa.array(rows.tolist(), pa.list_(pa.float32()))
    pq.write_table(pa.table({"embedding": column}, metadata=model and {"model": model}), path)


@pytest.fixture
def folders(tmp_path):
    for side, rows in (("new", NEW), ("old", OLD)):
        for k, part in enumerate(np.split(rows, 12)):
            write(tmp_path / side / f"part-{k}.parquet", part)
    return tmp_path / "new", tmp_path / "old"


def test_groups_follow_the_numbers_in_names_and_empty_shards_are_skipped(folders):
    write(folders[0] / "part-12.parquet", NEW[:0])
    groups = np.arange(len(NEW)) // 40
    ours = Adapter(residual=None).fit_files(*folders, groups=groups).rigidity_
    expected = Adapter(residual=None).fit(NEW, OLD.astype(np.float32), groups=groups).rigidity_
    assert (ours.held_out, ours.cosine.value) == pytest.approx(
        (expected.held_out, expected.cosine.value)
    )


def test_one_shuffled_shard_is_named(folders):
    write(folders[1] / "part-3.parquet", RNG.permutation(OLD[450:600]))
    with pytest.raises(ValueError, match=r"part-3\.parquet: "):
        Adapter().fit_files(*folders)


def test_shards_of_two_models_are_refused(folders):
    for k in (0, 1):
        write(folders[0] / f"part-{k}.parquet", NEW[:150], f"v{k}")
    with pytest.raises(ValueError, match="shards must be of one model"):
        Adapter().fit_files(*folders)


def test_linked_folders_are_mapped_and_the_output_stays_outside(folders, tmp_path):
    adapter, (new, _) = Adapter(residual=None).fit_files(*folders), folders
    write(tmp_path / "elsewhere" / "more.parquet", NEW[:100])
    (new / "linked").symlink_to(tmp_path / "elsewhere")
    assert adapter.transform_files(new, tmp_path / "adapted") == 1900
    with pytest.raises(ValueError, match="must lie apart from the input"):
        adapter.transform_files(new, new / "adapted")
    with pytest.raises(ValueError, match="a cluster needs a folder"):
        adapter.transform_files(new / "part-0.parquet", tmp_path / "a.npy", cluster=Cluster("auto"))
