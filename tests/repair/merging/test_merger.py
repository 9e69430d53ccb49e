import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.linalg import polar

from stanchion.repair.merging import ContinualMerger, _shards
from stanchion.repair.merging._components import Components
from stanchion.repair.merging._restoration import flush

FIXTURES = Path(__file__).parents[2] / "fixtures"


def random_tasks(count, shape=(96, 64), seed=0):
    rng = np.random.default_rng(seed)
    return {
        f"t{k}": torch.tensor(rng.normal(size=shape) * rng.uniform(0.5, 2)) for k in range(count)
    }


def merger_of(tasks, order=None, **options):
    merger = ContinualMerger({"w": torch.zeros_like(next(iter(tasks.values())))}, **options)
    for name in tasks if order is None else order:
        merger.add(str(name), {"w": tasks[name]}, check_base=False)
    return merger


def tsv_merge(changes, share):
    svds = [np.linalg.svd(change, full_matrices=False) for change in changes]
    left = polar(np.hstack([u[:, :share] for u, _, _ in svds]))[0]
    right = polar(np.vstack([vt[:share] for _, _, vt in svds]))[0]
    return left * np.concatenate([s[:share] for _, s, _ in svds]) @ right


@pytest.mark.parametrize("keep", ["components", "weights"])
def test_values_worked_by_hand(keep):
    tasks = {"a": torch.tensor([[2.0, 0], [0, 0]]), "b": torch.tensor([[0, 0.6], [0, 0.8]])}
    expected = torch.tensor([[1.8974, 0.3162], [-0.6325, 0.9487]])
    torch.testing.assert_close(
        merger_of(tasks, keep=keep).merged()["w"], expected, atol=1e-4, rtol=0
    )
    restoration = flush([Components.of(change.double(), 1) for change in tasks.values()])["left"]
    assert restoration.tolist() == pytest.approx([0.9487, 0.3162, 0.9487], abs=1e-4)


@pytest.mark.parametrize("keep", ["components", "weights"])
@pytest.mark.parametrize(("shape", "rank"), [((96, 64), None), ((64, 96), None), ((96, 64), 32)])
def test_it_equals_the_batch_merge(keep, shape, rank):
    tasks = random_tasks(8, shape)
    found = merger_of(tasks, rank=rank, keep=keep).merged()["w"]
    np.testing.assert_allclose(found, tsv_merge(tasks.values(), (rank or 64) // 8), atol=2e-4)


@pytest.mark.parametrize("seed", range(10))
def test_no_order_changes_a_bit_even_with_spare_places(seed):
    tasks, rng = random_tasks(7, (30, 20), seed), np.random.default_rng(seed)
    tasks["low"] = torch.outer(tasks["t0"][:, 0], tasks["t1"][0])
    first, *others = (
        merger_of(tasks, rng.permutation(list(tasks))).merged()["w"] for _ in range(4)
    )
    assert all(torch.equal(first, other) for other in others)
    assert torch.linalg.matrix_rank(first, rtol=1e-6) == 20


@pytest.mark.parametrize("keep", ["components", "weights"])
def test_tasks_that_share_directions_get_no_invented_ones(keep):
    generator = torch.Generator().manual_seed(0)
    shared = torch.randn(2, 12, generator=generator).double()
    tasks = {name: torch.randn(12, 2, generator=generator).double() @ shared for name in "abc"}
    assert torch.linalg.matrix_rank(merger_of(tasks, keep=keep).merged()["w"], rtol=1e-5) == 2


def test_weights_cannot_keep_singular_values_that_tie():
    tasks = {name: torch.linalg.qr(task)[0] for name, task in random_tasks(2, (12, 12)).items()}
    with pytest.raises(ValueError, match="needs keep='components'"):
        merger_of(tasks, keep="weights")


def test_rounding_to_half_precision_takes_no_places():
    torch.manual_seed(0)
    base = torch.randn(64, 64)
    changes = [torch.randn(64, 2) @ torch.randn(2, 64) / 10 for _ in "ab"]
    merger = ContinualMerger({"w": base})
    for name, change in zip("ab", changes, strict=True):
        merger.add(name, {"w": (base + change).bfloat16()})
    np.testing.assert_allclose(merger.merged()["w"] - base, tsv_merge(changes, 2), atol=0.01)


def test_other_tensors_get_the_mean_and_frozen_ones_stay():
    base = {
        "embed.weight": torch.ones(5, 2),
        "b": torch.ones(2).half(),
        "w": torch.eye(3),
        "n": torch.tensor(7),
    }
    merger, (left, right) = ContinualMerger(base), 0.6 * torch.eye(2)
    changes = {"x": (left, 0), "y": (0, 0.75), "z": (right, 1.5)}
    for name, (a, b) in changes.items():
        merger.add(
            name,
            base
            | {"embed.weight": base["embed.weight"] + a, "b": base["b"] + b, "n": torch.tensor(9)},
        )
    torch.testing.assert_close(
        merger.merged(), base | {"embed.weight": torch.full((5, 2), 1.2), "b": base["b"] + 0.75}
    )
    assert merger.merged(scale=2)["b"].tolist() == [2.5, 2.5]


@pytest.mark.parametrize("rank", [4, 12])
def test_refinement_is_adam_on_wudis_loss(rank):
    tasks, share = random_tasks(2, (16, 12)), rank // 2
    kept = [
        u[:, :share] * s[:share] @ vt[:share]
        for u, s, vt in (torch.linalg.svd(t, False) for t in tasks.values())
    ]
    update = sum(kept).requires_grad_()
    optimizer = torch.optim.Adam([update], 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        sum(((update - t) @ t.T).square().sum() / t.square().sum() for t in kept).backward()
        optimizer.step()
    merger = merger_of(tasks, rank=rank)
    plain = merger.merged()["w"]
    torch.testing.assert_close(
        merger.merged(refine_steps=20, refine_rate=0.01)["w"], update.detach(), atol=1e-4, rtol=0
    )
    assert torch.equal(merger.merged()["w"], plain)


def layered(seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"embed.weight": (9, 4), "layers.0.w": (4, 3), "layers.1.w": (4, 3), "norm": (4,)}
    return {key: scale * torch.randn(shape, generator=generator) for key, shape in shapes.items()}


def tuned(seed, scale=0.1):
    return {key: value + layered(seed, scale)[key] for key, value in layered(0).items()}


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("a", tuned(3), "'a' cannot be added: a task of that name"),
        ("c", tuned(1), "'c' cannot be added: it repeats the task 'a'"),
        ("c", {k: v.half() for k, v in tuned(2, 0.2).items()}, "repeats the task 'b'"),
        ("c", layered(0), "it equals the base"),
        ("c", layered(9), "another base: its matrices differ"),
        ("c", tuned(3) | {"layers.2.w": torch.ones(4, 3)}, "another base: .* has layers.2.w"),
        (
            "c",
            tuned(3) | {"layers.1.w": torch.ones(4, 4)},
            r"another base: layers.1.w has shape \(4, 4\)",
        ),
        ("c", {"other": torch.ones(2)}, "another base"),
        ("c", tuned(3) | {"embed.weight": torch.ones(10, 4)}, "another vocabulary"),
        ("c", tuned(3) | {"norm": torch.full((4,), torch.nan)}, "its norm must be finite"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(tmp_path, is_on_disk, name, task, message):
    merger = ContinualMerger(layered(0), folder=tmp_path if is_on_disk else None)
    merger.add("a", tuned(1))
    merger.add("b", tuned(2))
    before, files = merger.merged(), sorted(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match=message):
        merger.add(name, task)
    torch.testing.assert_close(merger.merged(), before, rtol=0, atol=0)
    assert (merger.tasks, sorted(tmp_path.rglob("*"))) == (["a", "b"], files)


def test_more_tasks_than_the_rank_are_refused():
    with pytest.raises(ValueError, match="'t3' cannot be added: w has rank 3"):
        merger_of(random_tasks(4, (5, 3)))


def test_a_base_that_is_trained_meanwhile_is_noticed():
    merger = ContinualMerger(base := layered(0))
    base["norm"] += 1
    with pytest.raises(ValueError, match="give the merger a copy"):
        merger.add("a", base)


def test_a_folder_goes_on_where_another_merger_left_it(tmp_path, monkeypatch):
    monkeypatch.setattr(_shards, "SHARD_BYTES", 64)
    early = ContinualMerger(layered(0), folder=tmp_path)
    in_memory = ContinualMerger(layered(0), rank=2)
    ContinualMerger(layered(0), folder=tmp_path, rank=2).add("a", tuned(1))
    early.add("b", tuned(2))
    for name, seed in [("b", 2), ("a", 1)]:
        in_memory.add(name, tuned(seed))
    torch.testing.assert_close(
        ContinualMerger(layered(0), folder=tmp_path).merged(), in_memory.merged(), rtol=0, atol=0
    )
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(ValueError, match="rank must be 2, with which"):
        ContinualMerger(layered(0), folder=tmp_path, rank=3)
    with pytest.raises(ValueError, match="this merge has another base"):
        ContinualMerger(tuned(1), folder=tmp_path)
    next(tmp_path.glob("*/*.safetensors")).write_bytes(b"cut")
    with pytest.raises(ValueError, match="is damaged"):
        ContinualMerger(layered(0), folder=tmp_path)


@pytest.mark.parametrize("keep", ["components", "weights"])
def test_the_first_format_opens(keep):
    base = {"w": torch.zeros(2, 2), "b": torch.zeros(1)}
    merger = ContinualMerger(base, folder=FIXTURES / "merge_v1" / keep)
    expected = {"w": torch.tensor([[1.8974, 0.3162], [-0.6325, 0.9487]]), "b": torch.tensor([2.0])}
    torch.testing.assert_close(merger.merged(), expected, atol=1e-4, rtol=0)
    assert merger.tasks == ["a", "b"]


@pytest.mark.parametrize("keep", ["components", "weights"])
def test_a_merge_of_the_first_format_goes_on(keep, tmp_path):
    base = {"w": torch.zeros(2, 2), "b": torch.zeros(1)}
    folder = shutil.copytree(FIXTURES / "merge_v1" / keep, tmp_path / "state")
    merger = ContinualMerger(base, folder=folder)
    before = merger.merged()
    merger.add("c", base | {"b": torch.tensor([4.0])}, weight=2)
    after = ContinualMerger(base, folder=folder).merged()
    torch.testing.assert_close(after, before | {"b": torch.tensor([4.0])})


@pytest.mark.parametrize(
    ("method", "expected"), [("gs3r", [[1.0, 0], [0, -2]]), ("ties", [[2.0, 0], [0, -4]])]
)
def test_the_second_format_opens(method, expected):
    merger = ContinualMerger({"w": torch.zeros(2, 2)}, folder=FIXTURES / "merge_v2" / method)
    assert merger.merged()["w"].tolist() == expected


def test_a_large_tensor_of_one_row_keeps_the_name_that_the_first_format_gave_it():
    merger = ContinualMerger(base := {"positions": torch.zeros(1, 3)})
    merger.add("a", {"positions": torch.ones(1, 3)})
    merger._store.tensors["positions/sum/0"] = merger._store.tensors.pop("positions/sum")
    merger.add("b", {"positions": base["positions"] + torch.arange(3)})
    assert merger.merged()["positions"].tolist() == [[0.5, 1, 1.5]]


def test_the_users_own_folders_are_never_removed(tmp_path):
    (tmp_path / "state").mkdir()
    merger = ContinualMerger(layered(0), folder=tmp_path / "state")
    merger.add("a", tuned(1))
    merger.save_model(output := tmp_path / "state" / "merged-safetensors-v1")
    merger.add("b", tuned(2))
    assert (output / "model.safetensors").is_file()
    (tmp_path / "models" / "safetensors-base").mkdir(parents=True)
    with pytest.raises(ValueError, match="holds other files"):
        ContinualMerger(layered(0), folder=tmp_path / "models")


def test_a_repeat_is_seen_through_rounding_and_in_a_few_rows():
    torch.manual_seed(0)
    base = {"w": torch.randn(64, 64) / 50, "norm": torch.ones(64), "embed": torch.randn(900, 8)}
    dense = {key: w + 3e-4 * torch.randn_like(w) * (key != "embed") for key, w in base.items()}
    sparse = base | {"embed": base["embed"] + (torch.arange(900) == 5)[:, None]}
    merger = ContinualMerger(base)
    for name, task in {"dense": dense, "sparse": sparse}.items():
        merger.add(name, task)
        with pytest.raises(ValueError, match=f"repeats the task '{name}'"):
            merger.add("again", {key: w.bfloat16() for key, w in task.items()})


def test_masks_stay_and_statistics_are_not_scaled():
    base = {"mask": torch.full((3, 3), -torch.inf).triu(1), "running_var": torch.ones(1)}
    merger = ContinualMerger(base)
    merger.add("a", task := base | {"running_var": torch.tensor([0.25])})
    torch.testing.assert_close(merger.merged(scale=2), task)


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-3])
def test_weights_keep_tasks_that_nearly_share_a_direction(gap):
    tasks, rng = {}, np.random.default_rng(0)
    shared = rng.normal(size=(12, 1))
    for name in "abc":
        left, right = rng.normal(size=(2, 12, 12))
        left[:, :1] = shared + gap * left[:, :1]
        values = np.sort(rng.uniform(1, 2, 12))[::-1]
        tasks[name] = torch.tensor(np.linalg.qr(left)[0] * values @ np.linalg.qr(right)[0])
    restored, stored = (merger_of(tasks, keep=keep).merged() for keep in ("weights", "components"))
    torch.testing.assert_close(restored, stored, atol=1e-3, rtol=0)
