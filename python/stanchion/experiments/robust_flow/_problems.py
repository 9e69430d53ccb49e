"""Points in the plane and small digits, spoilt in known places."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn

from stanchion.common.training import descend, seeded
from stanchion.experiments import _digits
from stanchion.experiments._outcome import Setup

CORRUPTED, MISLABELLED = 0.2, 0.4
_POINTS, _SIDE = 4000, 14
# The set, what corrupts its samples, and whether labels are wrong.
SCENARIOS = {
    "moons, scattered": ("moons", "scattered", False),
    "ring, noisy": ("ring", "noise", False),
    "ring, distant cluster": ("ring", "cluster", False),
    "ring, wrong labels": ("ring", None, True),
    "digits, noisy": ("digits", "noise", False),
    "digits, wrong labels": ("digits", None, True),
    "digits, both": ("digits", "noise", True),
}


@dataclass(frozen=True)
class Problem:
    """Without wrong labels, the flow is unconditional."""

    data: Tensor
    labels: Tensor | None
    is_corrupted: Tensor
    is_mislabelled: Tensor
    true_labels: Tensor
    test: Tensor
    test_labels: Tensor
    classify: Callable[[Tensor], Tensor] | None


def make_problem(setup: Setup, scenario: str, seed: int) -> Problem:
    kind, corruption, has_wrong_labels = SCENARIOS[scenario]
    with seeded(seed):
        if kind == "digits":
            (data, truth), test, classify = _small_digits(setup)
        else:
            draw = _ring if kind == "ring" else _moons
            count = _POINTS // (4 if setup.quick else 1)
            (data, truth), test, classify = draw(count), draw(count // 2), _nearest_blob
        is_corrupted, is_mislabelled = (
            torch.randperm(len(data)) < share * len(data)
            for share in (CORRUPTED * bool(corruption), MISLABELLED * has_wrong_labels)
        )
        data, noise = data.clone(), torch.randn_like(data)
        if corruption == "noise":
            data[is_corrupted] += (0.6 if kind == "digits" else 1.0) * noise[is_corrupted]
        elif corruption == "cluster":
            data[is_corrupted] = 4 + 0.2 * noise[is_corrupted]
        else:
            data[is_corrupted] = 10 * torch.rand_like(data[is_corrupted]) - 5
        classes = int(truth.max()) + 1
        labels = (truth + is_mislabelled * torch.randint(1, classes, truth.shape)) % classes
    given, judge = (labels, classify) if has_wrong_labels else (None, None)
    return Problem(data, given, is_corrupted, is_mislabelled, truth, *test, judge)


def _centres() -> Tensor:
    return torch.view_as_real(torch.polar(torch.tensor(2.0), torch.arange(8) * torch.pi / 4))


def _ring(count: int) -> _digits.Labelled:
    labels = torch.arange(count) % 8
    return _centres()[labels] + 0.15 * torch.randn(count, 2), labels


def _nearest_blob(points: Tensor) -> Tensor:
    return torch.cdist(points, _centres()).argmin(1)


def _moons(count: int) -> _digits.Labelled:
    labels, angles = torch.arange(count) % 2, torch.pi * torch.rand(count)
    arc = torch.stack([2 * angles.cos() - 1, 2 * angles.sin() - 0.5], 1)
    return (1 - 2 * labels[:, None]) * arc + 0.1 * torch.randn(count, 2), labels


@cache
def _small_digits(
    setup: Setup,
) -> tuple[_digits.Labelled, _digits.Labelled, Callable[[Tensor], Tensor]]:
    """At 14 × 14 in [-1, 1], with a judge that learnt the true labels."""
    digits = _digits.bundled() if setup.quick else _digits.load(setup)
    low, high = digits.train[0].aminmax()
    (images, labels), test = (
        (nn.functional.adaptive_avg_pool2d(2 * (x - low) / (high - low) - 1, _SIDE), y)
        for x, y in (digits.train, digits.test)
    )
    with seeded(0):
        judge = nn.Sequential(
            *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(800, 10)),
        )

    def loss(rows: list[int]) -> Tensor:
        noisy = images[rows] + 0.2 * torch.randn_like(images[rows])
        return nn.functional.cross_entropy(judge(noisy), labels[rows])

    fit = partial(descend, batch_size=64, rate=5e-3, seed=0, warm_up=0.1)
    fit(judge.parameters(), loss, len(labels), epochs=2 if setup.quick else 12)
    return (images, labels), test, lambda x: judge(x.clamp(-1, 1)).argmax(1)
