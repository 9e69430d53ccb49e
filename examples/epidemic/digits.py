"""A node that learns scikit-learn's digits from its own uneven share of them.

Run this file with trained weights as arguments to see their accuracy.
"""

import sys

import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from stanchion.train import epidemic

pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16).float(), torch.tensor(digits)
TRAINING_ROWS = 1400


def new_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


def build(index: int, count: int) -> epidemic.Node:
    rows = epidemic.dirichlet_shards(labels[:TRAINING_ROWS], count)[index]
    data = DataLoader(TensorDataset(images[rows], labels[rows]), batch_size=25, shuffle=True)
    model = new_model()
    return epidemic.Node(model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), data)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        model = new_model()
        model.load_state_dict(load_file(path))
        is_right = model(images[TRAINING_ROWS:]).argmax(1) == labels[TRAINING_ROWS:]
        print(f"{path}: {is_right.float().mean():.1%} of unseen digits")
