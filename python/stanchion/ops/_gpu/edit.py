"""The edit solver in Triton. As on the CPU, the pass for one key makes the edit before it."""

import threading
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from stanchion._triton.edit import plan, sweep
from stanchion.ops._gpu.devices import launch_triton, wait_for

_STRIP, _PLAN_BLOCK = 16, 1024
_TILE_BYTES = 512  # what a warp loads at once, so that no sum along a row leaves its warp


class _State(NamedTuple):
    matrix: torch.Tensor  # U, and to its right Δᵀ
    progress: torch.Tensor  # the latest edit that each strip has had
    number: int  # of the latest edit, which the rest describes
    diagonal: torch.Tensor
    c: torch.Tensor
    v: torch.Tensor


class Solver:
    # A solver may be made in inference mode and be used outside it.
    @torch.inference_mode(False)
    def __init__(self, regularizer: torch.Tensor, out_features: int, dtype: np.dtype) -> None:
        size = len(regularizer)
        self._sizes, self._limits, self._lock = (
            (size, out_features),
            np.finfo(dtype),
            threading.Lock(),
        )
        factor, failure = torch.linalg.cholesky_ex(regularizer, upper=True)
        if failure.item():
            raise np.linalg.LinAlgError
        inverse = torch.eye(size, dtype=torch.float64, device=regularizer.device)
        inverse = torch.linalg.solve_triangular(factor, inverse, upper=True)
        del factor
        scales = inverse.diagonal().clone()
        strips, self._tile = triton.cdiv(size, _STRIP), _TILE_BYTES // dtype.itemsize
        columns = triton.cdiv(size + out_features, self._tile) * self._tile
        matrix = inverse.new_zeros((strips * _STRIP, columns), dtype=getattr(torch, dtype.name))
        matrix[:size, :size] = inverse.div_(scales)
        diagonal = scales.square()
        is_normal = (diagonal >= np.finfo(np.float64).tiny) & diagonal.isfinite()
        if not (is_normal.all() and torch.stack(matrix.aminmax()).isfinite().all()):
            raise FloatingPointError
        progress, none = matrix.new_zeros(strips, dtype=torch.int64), matrix.new_zeros(columns)
        self._state = _State(matrix, progress, 0, diagonal, none, none)
        self._products = matrix.new_zeros(strips, columns)  # zero left of the diagonal, for good
        wait_for(matrix.device)

    def edit(self, keys: torch.Tensor, targets: torch.Tensor, weight: float) -> None:
        with self._lock:
            state, summaries = self._state, keys.new_empty(len(keys), 4)
            if len(keys) > 1:  # a later key can be rejected after earlier ones were made
                state = state._replace(matrix=state.matrix.clone(), progress=state.progress.clone())
            for row in range(len(keys)):
                self._sweep(state, keys[row])
                products = self._products.sum(0, dtype=torch.float64)
                planned = torch.empty_like(state.diagonal), *state.c.new_zeros(2, len(state.c))
                arguments = products, targets[row], state.diagonal, *planned, summaries[row], weight
                launch_triton(plan, 1, *arguments, *self._sizes, BLOCK=_PLAN_BLOCK, num_warps=8)
                state = _State(state.matrix, state.progress, state.number + 1, *planned)
            self._judge(summaries.numpy(force=True), weight)
            self._state = state

    def delta(self) -> torch.Tensor:
        with self._lock:
            state, (size, outputs) = self._state, self._sizes
            self._sweep(state, state.diagonal)  # any key will do
            found = state.matrix[:size, size : size + outputs].T
            found = found.clone(memory_format=torch.contiguous_format)
            wait_for(found.device)  # the next call may come on another stream
            return found

    def _sweep(self, state: _State, key: torch.Tensor) -> None:
        tensors = state.matrix, state.progress, state.c, state.v, key, self._products
        sizes = state.number, self._sizes[0], state.matrix.shape[1]
        launch_triton(sweep, len(state.progress), *tensors, *sizes, STRIP=_STRIP, TILE=self._tile)

    def _judge(self, summaries: Any, weight: float) -> None:
        """By the limits of cpp/edit/plan.cpp. Written so that NaN fails."""
        margin, limit = float(self._limits.eps) ** 0.5, float(self._limits.max) ** 0.5
        for row, (a, c_size, v_size, _) in enumerate(summaries.tolist()):
            if weight < 0 and not a < -margin:
                raise FloatingPointError(True, row)
            if not all(size < limit for size in (abs(a), c_size, v_size, c_size * v_size)):
                raise FloatingPointError(False, row)
