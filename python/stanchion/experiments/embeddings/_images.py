"""Small grey images, each with an identity."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits

from stanchion.experiments._outcome import Setup

SIDE = 32
_SUFFIXES = (".pgm", ".png", ".jpg", ".jpeg")
_FEWEST_PEOPLE, _FEWEST_IMAGES, _MOST_IMAGES = 9, 4, 20


@dataclass(frozen=True)
class Images:
    pixels: torch.Tensor  # (identities, images of each, 1, SIDE, SIDE), standardised
    can_mirror: bool


def read_folder(setup: Setup) -> Images:
    """`faces`, with a folder per person. All give as many images as the one with the fewest."""
    root = setup.data and setup.data / "faces"
    if root is None or not root.is_dir():
        raise ValueError(
            "--data must hold `faces`, with a folder of images per person; or use --quick"
        )
    people = [
        sorted(path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES)
        for folder in sorted(root.iterdir())
        if folder.is_dir()
    ]
    people = [paths for paths in people if len(paths) >= _FEWEST_IMAGES]
    if len(people) < _FEWEST_PEOPLE:
        raise ValueError(
            f"{root} must have {_FEWEST_PEOPLE} folders with {_FEWEST_IMAGES} images or more, "
            f"got {len(people)}"
        )
    count = min(_MOST_IMAGES, *map(len, people))
    opened = [[Image.open(path).convert("L") for path in paths[:count]] for paths in people]
    return _standardised(opened, can_mirror=True)


def digits() -> Images:
    data = load_digits()
    classes = (data.images[data.target == digit][:_MOST_IMAGES] for digit in range(10))
    opened = [[Image.fromarray(image.astype("u1") * 15) for image in group] for group in classes]
    return _standardised(opened, can_mirror=False)


def _standardised(groups: list[list[Image.Image]], *, can_mirror: bool) -> Images:
    small = [[np.asarray(image.resize((SIDE, SIDE))) for image in group] for group in groups]
    pixels = torch.tensor(np.array(small)).float()[:, :, None]
    pixels -= pixels.mean((3, 4), keepdim=True)
    return Images(pixels / (pixels.std((3, 4), keepdim=True) + 1e-6), can_mirror)
