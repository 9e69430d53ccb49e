"""The definition of the edit solver: the batch's normal equations, in float64."""

import numpy as np

from stanchion._arrays import FloatArray


class Solver:
    def __init__(self, regularizer: FloatArray, out_features: int, dtype: np.dtype) -> None:
        np.linalg.cholesky(regularizer)
        self._gram = regularizer
        self._cross = np.zeros((len(regularizer), out_features))
        self._dtype = dtype

    def edit(self, keys: FloatArray, targets: FloatArray, weight: float) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            gram = self._gram + weight * keys.T @ keys
            cross = self._cross + weight * keys.T @ targets
        if not (np.isfinite(gram).all() and np.isfinite(cross).all()):
            raise FloatingPointError(False, None)
        if weight < 0 and np.linalg.eigvalsh(gram)[0] <= 0:
            raise FloatingPointError(True, None)
        self._gram, self._cross = gram, cross

    def delta(self) -> FloatArray:
        return np.linalg.solve(self._gram, self._cross).T.astype(self._dtype, order="C")
