import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

from stanchion.train.robust_flow import MLP, RobustLoss

CENTRES = torch.tensor([[0.0, 0], [3, 0], [0, 3], [3, 3], [-3, 0], [0, -3]])


def ideal(t, x, labels=None, s=0.5):
    """The exact field for normal data around each label's centre."""
    t, centre = t[:, None], 0 if labels is None else CENTRES[labels]
    return centre + (x - t * centre) * (t * s * s - (1 - t)) / ((1 - t) ** 2 + (t * s) ** 2)


def blobs(count=600, wrong=0.3):
    torch.manual_seed(0)
    truth = torch.arange(count) % 6
    labels = (truth + (torch.rand(count) < wrong) * torch.randint(1, 6, [count])) % 6
    return CENTRES[truth] + 0.2 * torch.randn(count, 2), labels, truth


def step(loss, residuals, indices):
    predicted = torch.tensor(residuals).sqrt()[:, None]
    return loss(predicted, torch.zeros_like(predicted), indices)


@pytest.mark.parametrize(
    ("t", "clean", "added"), [(0.1, 0.3077, 4.908), (0.5, 0.8, 10.24), (0.9, 1.1765, 0.886)]
)
def test_scores_equal_the_closed_form(t, clean, added):
    torch.manual_seed(0)
    data = 0.5 * torch.randn(2, 200_000) + torch.tensor([[0.0], [2.0]])
    loss = RobustLoss(2, contamination=0.5, times=[t], early_times=[], method="paper")
    loss.sweep(ideal, data)
    assert loss.scores.tolist() == pytest.approx([clean, clean + added], rel=0.01)
    assert loss.weights.tolist() == [1, 0]


def test_weights_follow_the_papers_formulas():
    data, labels, _ = blobs()
    loss = RobustLoss(600, contamination=0.25, check_labels=True, temperature=0.3, method="paper")
    loss.sweep(ideal, data, labels)
    by_score = torch.sigmoid((loss.scores.quantile(0.75) - loss.scores) / 0.3)
    torch.testing.assert_close(loss.weights, by_score * torch.sigmoid(-loss.margins / 0.3))

    predicted, target, rows = torch.randn(4, 2, requires_grad=True), torch.randn(4, 2), [5, 0, 5, 9]
    loss(predicted, target, rows).backward()
    expected = loss.weights[rows, None] * 2 * (predicted - target) / 8
    torch.testing.assert_close(predicted.grad, expected)


@pytest.mark.parametrize(("rivals", "share"), [(2, 0.99), (5, 1)])
def test_margins_equal_brute_force(rivals, share):
    (data, labels, _), noise = blobs(), torch.tensor([0.3, -0.8])
    loss = RobustLoss(
        600, check_labels=True, label_times=[0.2, 0.5, 0.8], rivals=rivals, method="paper"
    )
    loss.sweep(ideal, data, labels, batch_size=77, source=lambda x: noise.expand_as(x))
    table = torch.zeros(600, 6)
    for t in (0.2, 0.5, 0.8):
        for k in range(6):
            v = ideal(torch.full([600], t), (1 - t) * noise + t * data, torch.full([600], k))
            table[:, k] += (v - (data - noise)).square().mean(1) / 3
    given = table[range(600), labels]
    table[range(600), labels] = torch.inf
    are_equal = loss.margins.isclose(given - table.min(1).values, 1e-4, 1e-4)
    assert are_equal.double().mean() >= share


def test_a_field_that_ignores_labels_gives_half_weights():
    data, labels, _ = blobs()
    loss = RobustLoss(600, check_labels=True, method="paper")
    loss.sweep(lambda t, x, y: ideal(t, x), data, labels)
    assert (set(loss.margins.tolist()), set(loss.weights.tolist())) == ({0}, {0.5})
    assert loss.suspects() == []


def test_suspects_tell_wrong_labels_from_corruption():
    data, labels, truth = blobs()
    data[:30] += 20
    loss = RobustLoss(600, contamination=0.05, check_labels=True)
    loss.sweep(ideal, data, labels)
    suspects = loss.suspects()
    assert {s.index for s in suspects if s.is_corrupted} == set(range(30))
    changes = {s.index: (s.label, s.likelier_label) for s in suspects if not s.is_corrupted}
    assert changes == {k: (labels[k], truth[k]) for k in range(30, 600) if labels[k] != truth[k]}
    assert loss.suspects(3) == suspects[:3]
    assert all(s.is_corrupted for s in suspects[:30])
    kept = {k: loss.weights[labels == k].mean().item() for k in range(6)}
    assert loss.kept_by_class() == pytest.approx(kept)


def test_the_running_average_by_hand():
    loss = RobustLoss(5, contamination=0.5, smoothing=0.9, warm_up=1, temperature=1)
    assert step(loss, [7.0], [0]) == pytest.approx(7)
    step(loss, [1.0, 2.0, 6.0], [0, 1, 1])
    step(loss, [11.0, np.inf, np.nan], [0, 1, 2])
    step(loss.eval(), [50.0], [3])
    assert loss.scores.tolist() == pytest.approx([2, 4, *[np.nan] * 3], nan_ok=True)
    assert loss.weights.tolist() == pytest.approx([0.7311, 0.2689, 1, 1, 1], abs=1e-4)
    assert [(s.index, s.margin, s.label) for s in loss.suspects()] == [(1, None, None)]


def test_a_cached_quantile_still_weighs_the_batch():
    loss = RobustLoss(1000, contamination=0.1, smoothing=0)
    step(loss, np.linspace(1, 2, 1000, dtype="f").tolist(), np.arange(1000))
    assert loss.weights.mean() == pytest.approx(0.9, abs=0.002)
    assert step(loss, [9.0, 1.0], [0, 999]) == pytest.approx(0.5)


@pytest.mark.parametrize(("smoothing", "mean"), [(None, 1 / 2), (0.99, 2 / 3)])
def test_training_times(smoothing, mean):
    torch.manual_seed(0)
    times = RobustLoss(1, contamination=0.1, smoothing=smoothing).draw_times(100_000)
    assert times.mean() == pytest.approx(mean, abs=0.005)


def test_it_drops_into_a_torchcfm_loop():
    torchcfm = pytest.importorskip("torchcfm")
    torch.manual_seed(0)
    data, field = torch.randn(32, 3, 4), MLP((3, 4), width=16)
    noise, loss = torch.randn_like(data), RobustLoss(32, contamination=0.2)
    matcher = torchcfm.ConditionalFlowMatcher(sigma=0)
    t, x, target = matcher.sample_location_and_conditional_flow(noise, data, torch.full([32], 0.3))
    torch.testing.assert_close(loss(field(t, x), target, range(32)), mse_loss(field(t, x), target))

    loss = RobustLoss(32, contamination=0.2, times=[0.3], early_times=[], method="paper")
    loss.sweep(field, data, source=lambda _: noise)
    errors = (field(t, x) - target).square().mean((1, 2))
    torch.testing.assert_close(loss.scores, errors)

    # Minibatch transport reorders the batch, and carries the indices along as its labels.
    matcher = torchcfm.ExactOptimalTransportConditionalFlowMatcher(sigma=0)
    t, x, target, _, rows = matcher.guided_sample_location_and_conditional_flow(
        noise, data, y1=torch.arange(32)
    )
    torch.testing.assert_close(x + (1 - t[:, None, None]) * target, data[rows])
    expected = loss.weights[rows] * (field(t, x) - target).square().mean((1, 2))
    torch.testing.assert_close(loss(field(t, x), target, rows), expected.mean())


def test_every_kind_of_data_gives_one_result(tmp_path):
    data, labels, _ = blobs(60)
    np.save(tmp_path / "x.npy", data.double().numpy())
    field, weights = MLP((2,), classes=6, width=8), []
    for kind in (data, np.load(tmp_path / "x.npy", mmap_mode="r"), TensorDataset(data, labels)):
        loss = RobustLoss(60, contamination=0.2, check_labels=True)
        loss.sweep(field, kind, labels if kind is data else labels.tolist())
        weights.append(loss.weights.tolist())
    assert weights[0] == weights[1] == weights[2]


def test_a_sweep_is_batched_and_leaves_no_trace():
    field, (data, labels, _), calls = MLP((2,), classes=6, width=8), blobs(), []
    field.register_forward_hook(lambda m, _, v: calls.append((len(v), m.training, v.requires_grad)))
    state = torch.get_rng_state()
    RobustLoss(600, contamination=0.1, check_labels=True).sweep(field, data, labels, batch_size=50)
    assert calls == [(50, False, False)] * 12 * (2 * 6 + 6 * 4 + 20)
    assert field.training
    assert torch.equal(state, torch.get_rng_state())


def test_other_conditions_and_half_precision():
    data, labels, _ = blobs(wrong=0)
    data[0] += 9

    def field(t, x, centres):
        return centres + ideal(t, x - t[:, None] * centres)

    loss = RobustLoss(600, contamination=0.01)
    loss.sweep(field, data.bfloat16(), CENTRES[labels])
    assert loss.suspects()[0].index == 0
    large = torch.full([1, 2], 500, dtype=torch.float16)
    assert RobustLoss(1)(large, -large, [0]) == 1e6
    with pytest.raises(ValueError, match="classes are unknown"):
        loss.kept_by_class()


def test_its_state_is_saved_and_survives_a_failed_sweep():
    data, labels, _ = blobs()
    loss, other = (RobustLoss(600, contamination=0.1, check_labels=True) for _ in "ab")
    loss.sweep(ideal, data, labels)
    state = load(save(loss.state_dict()))
    other.load_state_dict(state)
    data[400, 1] = torch.nan
    with pytest.raises(FloatingPointError, match="sample 400"):
        loss.sweep(ideal, data, labels, seed=1)
    assert other.suspects() == loss.suspects() != []
    with pytest.raises(ValueError, match="upgrade Stanchion"):
        other.load_state_dict(state | {"_format_version": torch.tensor(2)})


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        (torch.zeros(3, 2), [0, 1, 0], "4 samples, got 3"),
        (torch.zeros(4, 2), [0, 1], "4 rows"),
        (torch.zeros(4, 2), None, "needs labels"),
        (torch.zeros(4, 2), [0.0, 1, 0, 1], "needs labels"),
        (torch.zeros(4, 2), [1] * 4, "two classes"),
        (torch.zeros(4, 2), [0, 1, -1, 0], "negative"),
        (torch.zeros(4, 2), list("abab"), "must be numbers"),
        (np.zeros((4, 2), np.uint8), [0, 1, 0, 1], "must be floats"),
        (torch.zeros(4, 3), [0, 1, 0, 1], "x's shape"),
    ],
)
def test_bad_sweeps_are_refused(data, labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        RobustLoss(4, check_labels=True).sweep(lambda t, x, y: x[:, :2], data, labels)


@pytest.mark.parametrize("indices", [[0], [0, 4], [-1, 0], [0.0, 1.0], [True, False]])
def test_bad_indices_are_refused(indices):
    with pytest.raises(ValueError, match="indices must be"):
        step(RobustLoss(4), [1.0, 1.0], indices)


@pytest.mark.parametrize(
    "options", [{"contamination": 20}, {"smoothing": 0.9}, {"warm_up": 5}, {"times": 0.5}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RobustLoss(4, **options)


def separable(kind):
    truth, t = torch.arange(1500) % 2, torch.rand(1500).sqrt() * 3 * torch.pi
    if kind == "spirals":
        turns = torch.stack([t.cos(), t.sin()], 1) * (t * (2 * truth - 1))[:, None] / 3
        return turns + 0.08 * torch.randn(1500, 2), truth
    if kind == "thin":
        return torch.cat(
            [0.3 * truth[:, None] + 0.03 * t[:, None] / 9, torch.randn(1500, 30)], 1
        ), truth
    truth = torch.arange(1500) % 50 if kind == "many" else (torch.arange(1500) < 40).long()
    return torch.randn(50, 100)[truth] + 0.2 * torch.randn(1500, 100), truth


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize("kind", ["spirals", "thin", "many", "rare"])
def test_right_labels_are_kept_though_the_field_knows_nothing(kind, share):
    torch.manual_seed(0)
    data, truth = separable(kind)
    classes, is_wrong = int(truth.max()) + 1, torch.rand(1500) < share
    labels = (truth + is_wrong * torch.randint(1, classes, [1500])) % classes
    loss = RobustLoss(1500, check_labels=True)
    loss.sweep(MLP(data.shape[1:], classes=classes, width=8), data, labels)
    assert loss.weights[~is_wrong].mean() > 0.95
    if share:
        chances = cross_val_predict(KNeighborsClassifier(20), data, labels, method="predict_proba")
        peer = roc_auc_score(is_wrong, -chances[range(1500), labels])
        assert roc_auc_score(is_wrong, loss.margins) > peer - 0.005
