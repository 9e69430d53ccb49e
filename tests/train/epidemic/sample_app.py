"""Nodes that tell three clusters apart, each from a share that is mostly one of them."""

import time
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stanchion.train.epidemic import Node


def build(index, _count=None, *, width=8, noisy=True):
    rng = np.random.default_rng(index)
    labels = torch.tensor(rng.choice(3, 40, p=np.roll([0.6, 0.2, 0.2], index)))
    inputs = torch.tensor(3 * np.eye(3)[labels] + rng.normal(size=(40, 3))).float()
    middle = [nn.BatchNorm1d(width), nn.Dropout(0.1)] if noisy else []
    model = nn.Sequential(nn.Linear(3, width), *middle, nn.Tanh(), nn.Linear(width, 3))
    start = np.random.RandomState(0)
    for parameter in model.parameters():
        parameter.data = torch.tensor(start.uniform(-1, 1, parameter.shape)).float()
    data = DataLoader(TensorDataset(inputs, labels), 10, True) if noisy else [(inputs, labels)]
    return Node(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), data)


def build_slow(index, count):
    def loss(model, batch):
        time.sleep(0.1)
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    return replace(build(index, count), loss=loss)
