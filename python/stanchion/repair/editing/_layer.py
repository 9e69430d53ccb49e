"""One edited matrix: its base weights, its solver, and which of the two weights the model has."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.pytorch_utils import Conv1D

from stanchion import _cpu, ops
from stanchion._arrays import Placement
from stanchion.repair.editing._moments import unpack
from stanchion.repair.editing._network import as_matrix

Floats = NDArray[np.float32]

MOVED = "the model was moved, cast or given to another editor; this one can only be saved"
_MARK = "_stanchion_shows_edits"


def shows_edits(model: torch.nn.Module) -> bool:
    return bool(vars(model).get(_MARK))


def mark(model: torch.nn.Module, *, is_edited: bool) -> None:
    vars(model)[_MARK] = is_edited


class Layer:
    """Neither `base` nor `edited` is ever written to. The model is pointed at one or the other."""

    def __init__(
        self,
        site: torch.nn.Module,
        base: NDArray[Any],
        moment: Floats,
        scale: float,
        rounding: str | None,
    ) -> None:
        self._site, self._packed_moment, self._scale = site, moment, scale
        self._base_array = base
        self._saved_as = (
            getattr(torch, rounding) if rounding else site.get_parameter("weight").dtype
        )
        self._shown = site.get_parameter("weight").data
        with torch.inference_mode(False):  # or no gradient could pass through it later
            self.base = self.edited = torch.from_numpy(base).to(self._shown)
        self._work = Placement(self.base.device).gpu_or_host
        self.solver: ops.EditSolver | None = None

    def show(self, *, edited: bool) -> None:
        weight = self._site.get_parameter("weight")
        if weight.data_ptr() != self._shown.data_ptr():
            raise ValueError(MOVED)
        weight.data = self._shown = self.edited if edited else self.base

    def restart(self, keys: Floats, targets: Floats) -> ops.EditSolver:
        """A new solver, which holds these edits."""
        self.solver = None  # frees its memory first
        # Each fact is two rows, which count half.
        regularizer = np.multiply(unpack(self._packed_moment), 2 * self._scale, dtype=np.float64)
        outputs = len(as_matrix(self._site, self.base))
        try:
            self.solver = _solved(self._work.place(regularizer), outputs, keys, targets)
        except torch.OutOfMemoryError:
            self.solver = _solved(regularizer, outputs, keys, targets)
        return self.solver

    @torch.inference_mode(False)
    def write(self, solver: ops.EditSolver) -> None:
        """Rounds W₀ + Δ once, so that errors do not build up in half precision."""
        base, self.edited = self._base_array, _empty_like(self.base)
        is_plain = base.dtype == np.float32 and base.flags.c_contiguous
        if is_plain and isinstance(state := solver._state, _cpu.EditSolver64):
            total = _empty_like(torch.from_numpy(base))
            state.write_sum(base, total.numpy(), isinstance(self._site, Conv1D))
            if self._saved_as == self.base.dtype == total.dtype and self.base.is_cpu:
                self.edited = total
            else:
                self.edited.copy_(total.to(self._saved_as))
        else:
            wide = solver.delta
            wide += as_matrix(self._site, self.base if torch.is_tensor(wide) else base)
            as_matrix(self._site, self.edited).copy_(torch.as_tensor(wide).to(self._saved_as))


def _solved(regularizer: Any, outputs: int, keys: Any, targets: Any) -> ops.EditSolver:
    solver = ops.EditSolver(regularizer, outputs)
    if len(keys):
        solver.add(keys, targets)
    return solver


def _empty_like(weight: torch.Tensor) -> torch.Tensor:
    """In pages of its own, which go back to the system when it is dropped.

    glibc seldom reuses a freed block for torch's next aligned one, so every edit would cost memory.
    """
    if weight.device.type != "cpu":
        return torch.empty_like(weight)
    pages = mmap.mmap(-1, weight.nbytes, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only some systems have huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=weight.dtype).as_strided(weight.shape, weight.stride())
