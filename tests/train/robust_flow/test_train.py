import copy
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from stanchion.train.robust_flow import MLP, RobustLoss, _train, sample, train

FIXTURE = Path(__file__).parents[2] / "fixtures" / "flow_checkpoint_v1.safetensors"
POINTS, LABELS = torch.arange(80.0).reshape(40, 2) % 7 / 4, torch.arange(40) % 2


def small_run(checkpoint=None, data=POINTS, hook=lambda *_: None, **options):
    torch.manual_seed(0)
    field = MLP((2,), classes=2, width=4, depth=1)
    loss = RobustLoss(40, contamination=0.1, check_labels=True)
    field.register_forward_hook(hook)
    train(field, loss, data, LABELS, checkpoint=checkpoint, **{"steps": 120} | options)
    return field, loss


def test_the_sampler_solves_a_known_flow():
    def field(t, x, y):
        return 2 * t[:, None] * x * y[:, None]

    start = sample(lambda t, x: 0 * x, (7, 3), seed=4)
    end = sample(field, (7, 3), [1, 0, 1, 1, 0, 1, 1], steps=50, batch_size=3, seed=4)
    growth = torch.tensor([1.0, 0, 1, 1, 0, 1, 1]).exp()[:, None]
    torch.testing.assert_close(end, start * growth, rtol=1e-3, atol=0)


def test_wrong_labels_do_not_reach_the_samples():
    torch.manual_seed(0)
    truth = torch.arange(900) % 3
    data = (2 * truth - 2 + 0.1 * torch.randn(900))[:, None]
    labels, accuracies = (truth + (torch.rand(900) < 0.3)) % 3, []
    for check in (False, True):
        field = MLP((1,), classes=3, width=32)
        train(field, RobustLoss(900, check_labels=check), data, labels, steps=500, rate=0.01)
        errors = sample(field, (900, 1), truth)[:, 0] - (2 * truth - 2)
        accuracies.append((errors.abs() < 1).double().mean())
    assert accuracies[0] < 0.8
    assert accuracies[1] > 0.98


def test_early_times_catch_a_cluster_that_the_field_has_learnt():
    torch.manual_seed(0)
    data, field = torch.randn(1000, 2), MLP((2,), width=32)
    data[:150] = 6 + 0.2 * data[:150]
    train(field, RobustLoss(1000), data, steps=500, rate=0.01)
    kept = []
    for options in ({}, {"early_times": []}):
        loss = RobustLoss(1000, contamination=0.2, **options)
        loss.sweep(field, data)
        kept.append(loss.weights[:150].mean())
    assert kept[0] < 0.05
    assert kept[1] > 0.6


@pytest.mark.parametrize("last_step", [55, 110])
def test_an_interrupted_run_resumes_exactly(last_step, tmp_path, monkeypatch):
    monkeypatch.setattr(_train, "_SECONDS_BETWEEN_SAVES", 0)
    steps = []

    def interrupt(field, *_):
        steps.extend([1] * field.training)
        if len(steps) == last_step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        small_run(tmp_path / "run", hook=interrupt)
    resumed = small_run(tmp_path / "run", hook=lambda f, *_: steps.extend([1] * f.training))
    assert len(steps) == last_step + 120 - last_step // 50 * 50
    for part, expected in zip(resumed, small_run(), strict=True):
        torch.testing.assert_close(part.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_of_version_1_opens_for_its_own_run_alone(tmp_path):
    path = Path(shutil.copy(FIXTURE, tmp_path))
    field, loss = small_run(path, hook=lambda *_: pytest.fail("it trained again"))
    assert loss.weights.sum() == pytest.approx(16.4417, abs=1e-3)
    assert field.output.bias.tolist() == pytest.approx([0.1297, 0.1591], abs=1e-3)
    for options, part in [({"steps": 200}, "schedule"), ({"data": -POINTS}, "data set")]:
        with pytest.raises(ValueError, match=f"another {part}"):
            small_run(path, **options)
    assert path.read_bytes() == FIXTURE.read_bytes()


def test_a_checkpoint_refuses_one_changed_row(tmp_path):
    data, field = torch.randn(600, 2), MLP((2,), width=4)
    train(field, RobustLoss(600), data, steps=1, checkpoint=tmp_path / "run")
    data[301] += 1
    with pytest.raises(ValueError, match="another data set"):
        train(field, RobustLoss(600), data, steps=1, checkpoint=tmp_path / "run")


def test_gradients_from_before_do_not_count():
    fields = [MLP((2,), width=4)]
    fields.append(copy.deepcopy(fields[0]))
    fields[0](torch.rand(40), POINTS).sum().backward()
    for field in fields:
        train(field, RobustLoss(40), POINTS, steps=2)
    torch.testing.assert_close(*(field.state_dict() for field in fields), rtol=0, atol=0)


@pytest.mark.parametrize("value", [torch.inf, torch.nan, -1e20])
def test_a_bad_sample_is_named_and_spoils_nothing(value):
    data, field = POINTS.clone(), MLP((2,), width=4)
    field.layers.append(torch.nn.BatchNorm1d(4))
    data[17] = value
    with pytest.raises(FloatingPointError, match="sample 17"):
        train(field, RobustLoss(40), data, batch_size=4)
    assert all(state.isfinite().all() for state in field.state_dict().values())


def test_frames_and_records_train_as_tensors_do():
    pairs = list(zip(POINTS, LABELS, strict=True))
    expected = small_run(steps=4)[0].state_dict()
    for data in (pd.DataFrame(POINTS.numpy()), pairs, [*map(list, pairs)], POINTS.tolist()):
        torch.testing.assert_close(small_run(data=data, steps=4)[0].state_dict(), expected)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (None, {}, "needs the argument labels"),
        (LABELS + 1, {}, "from 0 to 1, got 2"),
        (LABELS[:, None], {}, "one integer for each sample"),
        (LABELS, {"contamination": 0.1, "smoothing": 0.9, "warm_up": 5}, "exceed the loss's warm"),
    ],
)
def test_mistakes_are_named(labels, options, message):
    with pytest.raises(ValueError, match=message):
        train(MLP((2,), classes=2), RobustLoss(40, **options), POINTS, labels, steps=5)


def test_the_loss_survives_a_cast_and_inference_mode():
    loss = RobustLoss(40, contamination=0.1).to(torch.bfloat16)
    with torch.inference_mode():
        loss.sweep(MLP((2,), width=4), POINTS)
    loss.load_state_dict(RobustLoss(40).state_dict())
    assert (loss.scores.dtype, loss.weights.sum()) == (torch.float32, 40)
