"""The maps from the new space to the old one, and how each is fitted."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stanchion import ops
from stanchion._arrays import HOST, Array, Placement
from stanchion.serve.embeddings._pairs import Moments
from stanchion.serve.embeddings._vectors import Vectors, rescaled

_HIDDEN_UNITS, _MOST_EPOCHS = 256, 60


@dataclass(frozen=True)
class Recipe:
    center: bool = False
    identity_prior: bool = False
    whiten: bool = False
    ridge: float | None = None
    mlp: bool = False

    def __str__(self) -> str:
        parts = {
            "procrustes": True,
            "centred": self.center,
            "identity prior": self.identity_prior,
            "whitened": self.whiten,
            f"ridge residual (α = {self.ridge or 0:g})": self.ridge is not None,
            "MLP residual": self.mlp,
        }
        return ", ".join(part for part, is_used in parts.items() if is_used)


@dataclass(frozen=True)
class Map:
    """x·matrix + offset + relu(x·hidden + hidden_offset)·output, scaled to unit length."""

    matrix: Vectors
    offset: Vectors
    hidden: Vectors | None = None
    hidden_offset: Vectors | None = None
    output: Vectors | None = None

    def __call__(self, x: Vectors) -> Vectors:
        y = x @ self.matrix
        y += self.offset
        if self.hidden is not None and self.hidden_offset is not None:
            y += np.maximum(x @ self.hidden + self.hidden_offset, 0) @ self.output
        return rescaled(y, out=y)

    def on_gpu(self, work: Placement) -> Callable[[Array], Array]:
        """The same for tensors. In float64, which no setting turns into TF32."""
        parts = {k: work.place(v).double() for k, v in vars(self).items() if v is not None}

        def apply(x: Array) -> Array:
            y = x @ parts["matrix"] + parts["offset"]
            if self.hidden is not None:
                y += (x @ parts["hidden"] + parts["hidden_offset"]).relu() @ parts["output"]
            return y / y.norm(dim=1, keepdim=True).clamp(min=1e-30)

        return apply


def _affine(matrix: Any, offset: Any) -> Map:
    return Map(np.ascontiguousarray(matrix, np.float32), np.asarray(offset, np.float32))


def identity(width: int) -> Map:
    return _affine(np.eye(width), np.zeros(width))


class Fitter:
    """Fits recipes to one set of moments. They share their decompositions."""

    def __init__(self, moments: Moments, *, center: bool) -> None:
        self._moments = moments.centred() if center else moments
        self._means = [center * total / moments.count for total in (moments.x, moments.y)]
        self._bases: dict[tuple[bool, bool], Vectors] = {}

    def fit(self, recipe: Recipe) -> Map:
        """All but the MLP."""
        if (key := (recipe.identity_prior, recipe.whiten)) not in self._bases:
            self._bases[key] = self._base(*key)
        matrix = self._bases[key]
        return self._map(matrix if recipe.ridge is None else self._ridge(matrix, recipe.ridge))

    def free_map(self) -> Map:
        """Least squares, with no pull toward any rotation."""
        return self._map(self._ridge(np.zeros_like(self._moments.xy), 0.1))

    def _map(self, matrix: Vectors) -> Map:
        return _affine(matrix, self._means[1] - self._means[0] @ matrix)

    def _ridge(self, matrix: Vectors, alpha: float) -> Any:
        xx, xy = self._moments.xx, self._moments.xy
        return matrix + np.linalg.solve(xx + alpha * np.eye(len(xx)), xy - xx @ matrix)

    def _base(self, identity_prior: bool, whiten: bool) -> Any:
        moments = self._moments
        product = moments.xy + np.eye(len(moments.xy)) if identity_prior else moments.xy
        if not whiten:
            return _polar(product, moments.work)
        new, old, half_back = self._whiteners
        matrix = new @ _polar(new @ product @ old, moments.work) @ half_back
        spread = np.sum(matrix * (moments.xx @ matrix))
        return matrix * np.sqrt(np.trace(moments.yy) / spread) if spread > 0 else matrix

    @cached_property
    def _whiteners(self) -> list[Vectors]:
        """Going only half the way back weighs the directions that tell items apart more."""

        def powers(moment: Vectors, *exponents: float) -> list[Vectors]:
            values, vectors = np.linalg.eigh(moment)
            values = np.maximum(values, 0) + max(values.mean(), 1e-12)
            return [(vectors * values**exponent) @ vectors.T for exponent in exponents]

        return powers(self._moments.xx, -0.5) + powers(self._moments.yy, -0.5, 0.25)


def with_mlp(base: Map, new: Vectors, old: Vectors, seed: int) -> Map:
    """Adds a network that is trained on what `base` misses."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPRegressor

    misses = old - (new @ base.matrix + base.offset)
    # The optimiser's defaults suit entries of about 1.
    gain, scale = np.float32(new.shape[1] ** 0.5), max(misses.std(), np.float32(1e-9))
    network = MLPRegressor(
        hidden_layer_sizes=(_HIDDEN_UNITS,),
        alpha=1.0,
        max_iter=_MOST_EPOCHS,
        early_stopping=len(new) >= 20,
        n_iter_no_change=3,
        random_state=seed % 2**32,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        network.fit(new * gain, misses / scale)
    (hidden, output), (hidden_offset, offset) = network.coefs_, network.intercepts_
    return replace(
        base,
        offset=base.offset + scale * offset,
        hidden=gain * hidden,
        hidden_offset=hidden_offset,
        output=scale * output,
    )


def _polar(matrix: Vectors, work: Placement) -> Any:
    return HOST.place(ops.procrustes(np.eye(len(matrix)), work.place(matrix)))
