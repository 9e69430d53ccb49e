import numpy as np
import pytest
import torch
from peft.utils import merge_utils

from stanchion.repair.merging import ContinualMerger
from tests.repair.merging.test_merger import merger_of, random_tasks, tsv_merge

WEIGHTS = [0.5, 2.0, 1.0]


def weighted(tasks, **options):
    merger = ContinualMerger({"w": torch.zeros_like(tasks["t0"])}, **options)
    for (name, change), weight in zip(tasks.items(), WEIGHTS, strict=False):
        merger.add(name, {"w": change}, weight=weight)
    return merger.merged()["w"]


def test_weighted_methods_equal_their_definitions():
    tasks = random_tasks(3, (24, 18))
    changes = [weight * change for weight, change in zip(WEIGHTS, tasks.values(), strict=True)]
    left, values, right = torch.linalg.svd(total := sum(changes), full_matrices=False)
    expected = {"sum": total, "mean": total / 3.5, "iso-c": values.mean() * left @ right}
    for method, update in (expected | {"gs3r": tsv_merge(changes, 6)}).items():
        np.testing.assert_allclose(weighted(tasks, method=method), update, atol=1e-4)


@pytest.mark.parametrize("density", [0.2, 0.7])
def test_ties_equals_pefts(density):
    tasks = random_tasks(4)
    expected = merge_utils.ties(list(tasks.values()), torch.ones(4), density)
    for order in (list(tasks), list(tasks)[::-1]):
        found = merger_of(tasks, order, method="ties", density=density).merged()["w"]
        torch.testing.assert_close(found, expected)


def test_ties_keeps_its_share_of_equal_entries_and_weighs_their_mean():
    found = merger_of({"a": torch.ones(10, 10)}, method="ties").merged()["w"]
    assert found.sum() == 20
    rows = torch.tensor([[4.0, 0], [1, 2], [-3, 1]])
    tasks = {f"t{k}": row[None] for k, row in enumerate(rows)}
    assert weighted(tasks, method="ties", density=1)[0].tolist() == pytest.approx([4 / 2.5, 5 / 3])


def test_dare_keeps_a_share_and_the_expectation_in_any_order():
    tasks = {"a": torch.ones(200, 200), "b": torch.full((200, 200), 10.0).triu()}
    first, second = (
        merger_of(tasks, o, method="dare", density=0.25).merged()["w"] for o in ("ab", "ba")
    )
    assert torch.equal(first, second)
    assert first.unique().tolist() == [0, 4, 40, 44]
    assert float(first.mean()) == pytest.approx(float(sum(tasks.values()).mean()), rel=0.05)


def test_each_of_the_stacked_experts_is_a_matrix_of_its_own():
    tasks = random_tasks(2, (3, 12, 8))
    merger = ContinualMerger({"experts.up": torch.zeros(3, 12, 8).double()})
    for name, change in tasks.items():
        merger.add(name, {"experts.up": change})
    expected = [tsv_merge([change[k] for change in tasks.values()], 4) for k in range(3)]
    np.testing.assert_allclose(merger.merged()["experts.up"], expected, atol=1e-4)


@pytest.mark.parametrize("decay", [0.5, 2])
@pytest.mark.parametrize("shape", [(300, 800), (300, 300), (800, 300)])
def test_float32_is_used_only_where_it_is_enough(shape, decay):
    """The second spectrum falls too steeply for it."""
    values, tasks = torch.arange(1.0, 301).double() ** -decay, {}
    for name, change in random_tasks(2, shape).items():
        left, _, right = torch.linalg.svd(change, full_matrices=False)
        tasks[name] = (left * values @ right).float()
    expected = tsv_merge([change.double() for change in tasks.values()], 150)
    found = merger_of(tasks).merged()["w"].numpy()
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


def test_no_order_changes_a_bit_in_float32_either():
    tasks = {name: change.float() for name, change in random_tasks(5, (200, 200)).items()}
    first, second = (merger_of(tasks, sorted(tasks, reverse=r)).merged()["w"] for r in (0, 1))
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "slerp"}, "method must be one of gs3r, sum"),
        ({"density": 0.5}, "density is for ties and dare, not gs3r"),
        ({"method": "sum", "rank": 3}, "rank is for gs3r, not sum"),
    ],
)
def test_options_of_another_method_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        merger_of(random_tasks(1), **options)
