"""Tiny embedding models, trained with an angular margin."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from stanchion.common.training import seeded
from stanchion.experiments.embeddings._images import SIDE

ARCHITECTURES, LOSSES = ("cnn", "transformer"), ("arcface", "cosface")
WIDTH = 16
_SCALE, _ARC_MARGIN, _COSINE_MARGIN, _BATCH, _SHIFT = 16, 0.5, 0.35, 32, 2


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, 48, 8, stride=8)
        self.places = nn.Parameter(torch.randn((SIDE // 8) ** 2, 48) / 5)
        self.block = nn.TransformerEncoderLayer(48, 4, 96, 0.0, batch_first=True, norm_first=True)

    def forward(self, images: torch.Tensor) -> Any:
        return self.block(self.patches(images).flatten(2).mT + self.places)


def _new_model(architecture: str) -> nn.Module:
    body: list[nn.Module] = [_Transformer()]
    if architecture == "cnn":
        body = []
        for before, after in [(1, 12), (12, 24), (24, 48)]:
            body += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(768, WIDTH), nn.BatchNorm1d(WIDTH))


def train_model(
    pixels: torch.Tensor, architecture: str, loss: str, *, can_mirror: bool, steps: int, seed: int
) -> nn.Module:
    """`pixels` has a row of images per identity."""
    images = functional.pad(pixels.flatten(0, 1), [_SHIFT] * 4, mode="replicate")
    with seeded(seed):
        model, centres = (
            _new_model(architecture),
            nn.Parameter(torch.randn(len(pixels), WIDTH) / 10),
        )
        optimizer = torch.optim.AdamW([*model.parameters(), centres], weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
        for _ in range(steps):
            rows = torch.randint(len(images), (_BATCH,))
            corners = torch.randint(2 * _SHIFT + 1, (_BATCH, 2)).tolist()
            crops = zip(images[rows], corners, strict=True)
            batch = torch.stack([image[:, y : y + SIDE, x : x + SIDE] for image, (y, x) in crops])
            if can_mirror:
                batch[::2] = batch[::2].flip(-1)
            labels = rows // pixels.shape[1]
            cosines = functional.normalize(model(batch)) @ functional.normalize(centres).T
            if loss == "cosface":
                harder = cosines - _COSINE_MARGIN
            else:
                harder = (
                    (cosines.clamp(-0.999, 0.999).acos() + _ARC_MARGIN).clamp(max=torch.pi).cos()
                )
            logits = torch.where(functional.one_hot(labels, len(pixels)).bool(), harder, cosines)
            optimizer.zero_grad()
            functional.cross_entropy(_SCALE * logits, labels).backward()
            optimizer.step()
            schedule.step()
    return model.eval()
