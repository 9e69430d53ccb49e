import numpy as np
import pytest

from stanchion.audit.forgetting import Snapshot, Transfer, from_features, tradeoff
from stanchion.audit.forgetting._clusters import cluster_scores
from stanchion.audit.forgetting._features import BACKBONE, PROBES

LABELS = np.repeat(list("abcdef"), 20)
TASKS = np.repeat([0, 1, 2], 40)
ROWS = {"test_labels": LABELS, "test_tasks": TASKS, "train_labels": LABELS, "train_tasks": TASKS}


def snapshot(blurred=(), predictions=LABELS):
    """Classes lie far apart, but those of a blurred task coincide."""
    classes = np.arange(120) // 20
    centres = 100 * np.eye(6)[np.where(np.isin(TASKS, blurred), 2 * TASKS, classes)]
    train, test = centres + np.random.default_rng(0).normal(size=(2, 120, 6))
    return Snapshot(train_features=train, test_features=test, predictions=predictions)


def test_transfer_worked_by_hand():
    transfer = Transfer(np.array([[[90, 10, 5], [60, 80, 20], [40, 50, 85]]]), np.full(3, 5))
    found = transfer.final, transfer.bwt, transfer.operational_fwt, transfer.gem_fwt
    assert found == pytest.approx((175 / 3, -40, 67.5, 10))
    first = Transfer(transfer.runs[:, :1], transfer.untrained)
    assert first.final == 90
    assert np.isnan([first.bwt, first.operational_fwt, first.gem_fwt]).all()


def test_cluster_scores_worked_by_hand():
    labels, clusters = np.repeat([0, 1, 2], 3), np.array([1, 1, 0, 0, 0, 0, 2, 2, 1])
    found = cluster_scores(labels, clusters, np.zeros(9))
    assert np.ravel(list(found.values())) == pytest.approx([7 / 9, 0.357143, 0.589510], abs=1e-6)
    assert cluster_scores(np.zeros(4, int), np.arange(4), np.zeros(4))[""] == [0.25]


@pytest.mark.parametrize("incremental", ["class", "task"])
def test_a_frozen_backbone_transfers_nothing_through_any_interface(incremental):
    options = {"interfaces": [*PROBES, *BACKBONE], "incremental": incremental, "repeats": 1}
    report = from_features([snapshot()] * 2, **ROWS, **options)
    assert len(report) == 20
    assert {(transfer.bwt, transfer.operational_fwt) for transfer in report.values()} == {(0, 0)}
    assert {report[name].final for name in report if name != "paper_probe"} == {100}


def test_the_verdict_tells_the_head_from_the_backbone():
    wrong = np.where(TASKS == 2, LABELS, "f")
    in_head = from_features([snapshot(), snapshot(), snapshot(predictions=wrong)], **ROWS)
    assert in_head.verdict.endswith("in the head: the head loses 100.0 points, and a new probe 0.0")
    halved = np.where(TASKS == 2, LABELS, np.array(list("ace"))[TASKS])
    in_backbone = from_features([snapshot(), snapshot(), snapshot([0, 1], halved)], **ROWS)
    assert "mostly in the backbone" in str(in_backbone)
    assert -60 < in_backbone["spectral"].bwt < -30
    assert in_backbone.plot().get_suptitle() == in_backbone.verdict


def test_noise_alone_gives_the_known_correlation():
    found = tradeoff(
        [Transfer(run) for run in np.random.default_rng(0).normal(size=(300, 1, 5, 5))]
    )
    assert found.by_chance == pytest.approx(-0.375, abs=0.03)
    assert found.p_value > 0.02
    runs = np.random.default_rng(0).normal(size=(20, 1, 5, 5))
    runs += np.arange(20)[:, None, None, None] * np.eye(5)
    assert tradeoff([Transfer(run) for run in runs]).p_value < 0.001


@pytest.mark.parametrize(
    ("snapshots", "options", "message"),
    [
        ([snapshot()] * 4, {}, "one per task, 3"),
        ([], {}, "at least one task"),
        (
            [snapshot()],
            {"test_tasks": TASKS + 1},
            "test_tasks must give each label a task's number",
        ),
        (
            [snapshot()],
            {"train_labels": None, "interfaces": "probe"},
            "train_labels and train_tasks must be given",
        ),
        ([snapshot(predictions=None)], {"interfaces": "head"}, "predictions must be a list"),
        ([snapshot(predictions=TASKS)], {}, "labels like those of test_labels"),
        ([snapshot()], {"interfaces": ["jlt"]}, "use a Tracker"),
        (
            [Snapshot(test_features=np.full((120, 2), np.nan))],
            {"interfaces": ["ward"]},
            "must be finite",
        ),
    ],
)
def test_bad_input_is_named(snapshots, options, message):
    with pytest.raises(ValueError, match=message):
        from_features(snapshots, **ROWS | {"repeats": 1} | options)


def test_the_default_interfaces_are_those_that_the_arrays_allow():
    report = from_features(iter([snapshot(predictions=None)] * 3), **ROWS | {"train_labels": None})
    assert list(report) == ["spectral", "spectral_ari", "spectral_nmi"]
    assert len(report["spectral"].scores) == 3


def test_a_probe_is_not_tested_on_its_own_rows_but_features_may_collapse():
    def probe(features):
        same = Snapshot(train_features=features, test_features=features.copy())
        return from_features([same], interfaces=["probe"], **ROWS)["probe"]

    with pytest.raises(ValueError, match="train_features must not be test_features"):
        probe(snapshot().test_features)
    assert probe(np.ones((120, 6))).scores.mean() == pytest.approx(100 / 6)
