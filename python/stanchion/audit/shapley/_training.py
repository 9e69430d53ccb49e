"""Trains the amortiser on cheap, noisy and unbiased Shapley values of many made-up rows."""

import numpy as np
import torch

from stanchion._arrays import Floats
from stanchion.audit.shapley._columns import CELLS_AT_ONCE
from stanchion.audit.shapley._game import Game
from stanchion.audit.shapley._network import Inputs, Singles, forward
from stanchion.common.progress import track
from stanchion.common.training import descend, seeded

_TRUNK, _SHAPES = 256, 12
_BATCH, _RATE, _DECAY = 512, 1e-2, 0.3
_MOST_SWAPPED = 0.6
_ROWS_PER_STRATUM = 200


def mixtures(rows: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Rows with some cells taken from others, so that the network cannot learn a few by heart."""
    own = rows[rng.integers(len(rows), size=count)]
    others = np.take_along_axis(rows, rng.integers(len(rows), size=own.shape), 0)
    is_swapped = rng.random(own.shape) < _MOST_SWAPPED * rng.random((count, 1)) ** 2
    return np.where(is_swapped, others, own)


def noisy_values(game: Game, rows: Floats, progress: bool) -> Floats:
    """Each row's gains along one order of the features and its reverse, with one filler."""
    width, rng, values = game.width, game.rng, np.empty(rows.shape)
    quantiles = (rng.permutation(len(rows)) + 1 - rng.random(len(rows))) / len(rows)
    step = max(1, CELLS_AT_ONCE // (2 * max(game.cells // min(game.size, width), width * width)))
    firsts = range(0, len(rows), step)
    for first in track(firsts, "Sampling", unit="batch", progress=progress):
        these = slice(first, first + step)
        ranks = rng.random(rows[these].shape).argsort(1)
        worths = game.draw(rows[these], ranks, quantiles[these])
        up, down = np.split(np.roll(worths, -1, 1) - worths, 2, axis=1)
        values[these] = np.take_along_axis((up - down) / 2, ranks, 1)
    # Most of the noise is the filler's own effect, which all rows that drew it share.
    count = max(1, min(game.size, len(rows) // _ROWS_PER_STRATUM))
    strata = np.ceil(quantiles * count).astype(int) - 1
    sums = np.transpose([np.bincount(strata, column) for column in values.T])
    means = sums / np.bincount(strata)[:, None]
    centred: Floats = values - (means - means.mean(0))[strata]
    return centred


def train(
    inputs: Inputs, rows: Floats, targets: Floats, epochs: int, seed: int, progress: bool
) -> dict[str, Singles]:
    width, scale = targets.shape[1], float(targets.std()) or 1.0
    owners = torch.tensor(inputs.owners(rows.shape[1]))
    is_own = (owners[:, None] == torch.arange(width).repeat_interleave(_SHAPES)).float()
    centre = torch.tensor(inputs(rows[:4096]).mean(0))
    shapes = {
        "first": (len(owners), _TRUNK),
        "second": (_TRUNK, _TRUNK),
        "shapes": (len(owners), width * _SHAPES),
        "sizes": (_TRUNK, width * _SHAPES),
        "last": (_TRUNK, width),
    }
    with seeded(seed):
        weights = {name: torch.randn(shape) / shape[0] ** 0.5 for name, shape in shapes.items()}
    weights |= {f"{name}_bias": torch.zeros(shapes[name][1]) for name in list(shapes)[:4]}
    weights["sizes_bias"][::_SHAPES] = 1
    weights["sizes"] *= 0.1
    weights["last"] *= 0
    wanted = torch.tensor(targets / scale, dtype=torch.float32)

    def current() -> dict[str, torch.Tensor]:
        """Inputs are centred through the biases."""
        found = weights | {"shapes": weights["shapes"] * is_own}
        return found | {
            f"{name}_bias": found[f"{name}_bias"] - centre @ found[name]
            for name in ("first", "shapes")
        }

    def loss(batch: list[int]) -> torch.Tensor:
        values = forward(current(), torch.from_numpy(inputs(rows[batch])))
        errors: torch.Tensor = values - wanted[batch]
        return errors.square().mean()

    descend(
        [weight.requires_grad_() for weight in weights.values()],
        loss,
        len(rows),
        epochs=epochs,
        batch_size=min(_BATCH, 32 + len(rows) // 500),
        rate=_RATE,
        seed=seed,
        weight_decay=_DECAY,
        warm_up=0.05,
        description="Training" if progress else None,
    )
    found = {name: weight.detach().numpy() for name, weight in current().items()}
    return found | {name: found[name] * scale for name in ("shapes", "shapes_bias", "last")}
