"""Images of digits, and a small CNN for them."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from stanchion.experiments._outcome import Setup

Labelled = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Digits:
    train: Labelled
    test: Labelled


def load(setup: Setup) -> Digits:
    path, names = setup.find("mnist*"), ("x_train", "y_train", "x_test", "y_test")
    with np.load(path) as file:
        if missing := [name for name in names if name not in file]:
            raise ValueError(f"{path} must hold the arrays {', '.join(missing)}")
        x_train, y_train, x_test, y_test = (torch.from_numpy(file[name]) for name in names)
    return Digits(_labelled(x_train / 255, y_train), _labelled(x_test / 255, y_test))


def bundled() -> Digits:
    """scikit-learn's, enlarged to MNIST's size."""
    digits = load_digits()
    small = torch.tensor(digits.images / 16).float()[:, None]
    images = nn.functional.interpolate(small, 28, mode="bilinear")[:, 0]
    images, labels = _labelled(images, torch.tensor(digits.target))
    return Digits((images[:1500], labels[:1500]), (images[1500:], labels[1500:]))


def new_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 5, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 10),
    )


def _labelled(images: torch.Tensor, labels: torch.Tensor) -> Labelled:
    return (images[:, None] - 0.13) / 0.31, labels.long()  # MNIST's mean and deviation
