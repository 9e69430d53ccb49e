"""A ready training loop, which can resume from a checkpoint."""

import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stanchion._options import check_integer, check_number
from stanchion.common.files.checkpoints import read_states, save_states, shapes_of
from stanchion.common.files.locks import write_lock
from stanchion.common.files.stored import load_state, require_identity
from stanchion.common.progress import track
from stanchion.common.training import seeded, shuffled_batches
from stanchion.train.robust_flow._loss import RobustLoss
from stanchion.train.robust_flow._path import Samples, between, noise_seed, velocity

_KIND, _FORMAT_VERSION = "flow checkpoint", 1
_BLOCK = 50  # steps from one seed, so that a run can resume exactly between two blocks
_SECONDS_BETWEEN_SAVES = 60
_LEAST_WEIGHT = 0.01


def train(
    field: nn.Module,
    loss: RobustLoss,
    data: Any,
    labels: Any = None,
    *,
    steps: int = 2000,
    batch_size: int = 128,
    rate: float = 3e-3,
    checkpoint: str | Path | None = None,
    seed: int = 0,
    progress: bool = False,
) -> None:
    """Trains the field in place with Adam, and sweeps after a quarter and a half of the steps.

    Until then, a sample is judged by its neighbours alone.
    After an interrupt or a non-finite loss, the weights are as the last finished step left them.

    Args:
        rate: The first learning rate, which falls to 0 along a cosine.
        checkpoint: A file for the field, the loss and the optimiser, written every minute and at
            the end. The same call goes on from there.
    """
    if not isinstance(loss, RobustLoss):
        raise TypeError(f"loss must be a RobustLoss, got {type(loss).__name__}")
    if loss._warm_up >= check_integer("steps", steps, 1):
        raise ValueError(f"steps must exceed the loss's warm_up of {loss._warm_up}, got {steps}")
    samples, count = loss._checked_samples(field, data, labels), len(loss.weights)
    schedule = {
        "steps": int(steps),
        "batch_size": check_integer("batch_size", batch_size, 1),
        "rate": check_number("rate", rate, "(0, inf)"),
        "seed": check_integer("seed", seed, 0),
    }
    optimizer = torch.optim.Adam(field.parameters(), rate, fused=True)
    parts: dict[str, Any] = {"field": field, "loss": loss, "optimizer": optimizer}
    path, identity, done = checkpoint and Path(checkpoint), dict[str, Any](), 0
    if path:
        identity = {"field": shapes_of(field), "loss": loss._settings(), "schedule": schedule}
        identity["data set"] = _fingerprint(samples, count)
    with write_lock(path) if path else nullcontext(), seeded(seed), torch.enable_grad():
        if path and path.exists():
            details, _ = load_state(path, _KIND, _FORMAT_VERSION, with_arrays=False)
            require_identity(path, details, identity)
            for part, state in zip(parts.values(), read_states(path, details), strict=True):
                part.load_state_dict(state)
            done = details["done"]
        field.train(), loss.train()
        if not done:
            loss._screen(samples, 4 * batch_size, seed)
        sweeps = {steps // 4, steps // 2} - {0}
        began = max(step for step in (0, *sweeps) if step < max(done, 1))
        batches: Iterator[torch.Tensor] = islice(
            _batches(loss, batch_size, seed + began), done - began, None
        )
        shown = track(
            range(done, steps), "Training", total=steps, done=done, unit="step", progress=progress
        )
        saved = -math.inf  # the first save is early, in case the file cannot be written
        for step in shown:
            if step % _BLOCK == 0:
                torch.manual_seed(noise_seed(seed, step, 1))
            if step in sweeps:
                loss.sweep(field, data, samples.labels, batch_size=4 * batch_size, seed=seed + step)
                batches = _batches(loss, batch_size, seed + step)
            optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
            _step(field, loss, optimizer, samples, next(batches))
            is_due = (step + 1) % _BLOCK == 0 and time.monotonic() > saved + _SECONDS_BETWEEN_SAVES
            if path and (is_due or step + 1 == steps):
                save_states(path, _KIND, _FORMAT_VERSION, identity | {"done": step + 1}, parts)
                saved = time.monotonic()


def _batches(loss: RobustLoss, size: int, seed: int) -> Iterator[torch.Tensor]:
    """Without the discarded samples, unless a running average must go on scoring them."""
    is_kept = (loss.weights.cpu() > _LEAST_WEIGHT) | (loss._smoothing is not None)
    rows = (is_kept | ~is_kept.any()).nonzero()[:, 0]
    return (rows[batch] for batch in shuffled_batches(len(rows), size, seed))


def _step(
    field: nn.Module,
    loss: RobustLoss,
    optimizer: torch.optim.Optimizer,
    samples: Samples,
    rows: torch.Tensor,
) -> None:
    data, labels = samples.finite_batch(rows)  # or the pass would spoil running statistics
    noise, t = torch.randn_like(data), loss.draw_times(len(rows)).to(data)
    value = loss(velocity(field, t, between(noise, data, t), labels), data - noise, rows)
    if not value.isfinite():
        raise FloatingPointError(f"the loss is {value.item()}; lower the rate")
    optimizer.zero_grad()
    value.backward()
    optimizer.step()


def _fingerprint(samples: Samples, count: int) -> str:
    """A dataset may be slow, and so gives some samples only; under one seed, if it augments."""
    digest = hashlib.sha256(str(count).encode())
    with seeded(0):
        for rows in torch.arange(0, count, 1 if samples.is_array else -(-count // 64)).split(256):
            digest.update(samples.batch(rows)[0].cpu().float().numpy().tobytes())
    if samples.labels is not None:
        digest.update(samples.labels.cpu().float().numpy().tobytes())
    return digest.hexdigest()
