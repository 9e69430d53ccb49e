"""The adapter, as a scikit-learn transformer."""

import itertools
import math
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from stanchion._arrays import Placement
from stanchion._options import check_integer, check_number
from stanchion.common.cluster import Cluster
from stanchion.serve.embeddings._diagnosis import MismatchWarning, require_related
from stanchion.serve.embeddings._fit import Fit
from stanchion.serve.embeddings._maps import Recipe
from stanchion.serve.embeddings._pairs import FEWEST_TO_HOLD_OUT, Pairs
from stanchion.serve.embeddings._rigidity import PairsNeeded, Rigidity, count_pairs
from stanchion.serve.embeddings._search import margins, nearest
from stanchion.serve.embeddings._shards import read_pairs, write_mapped
from stanchion.serve.embeddings._vectors import (
    Vectors,
    as_labels,
    as_pairs,
    as_rows,
    require_rows,
    spans,
    spread_rows,
    unit_rows_on_gpu,
)

Switch = bool | Literal["auto"]
_RIDGES = (10.0, 1.0)
_FEWEST_TO_CHECK_ALONE = 100


@dataclass(frozen=True)
class Matches:
    """Each query's best row of the gallery, with its cosine.

    Attributes:
        margins: How far the adapted query could move before another row would win.
        radius: How far an adapted query lies from the old model's, at most, at the confidence.
        certified: Where the margin is above the radius, so the old model would find the same row.
    """

    rows: NDArray[np.int64]
    scores: Vectors
    margins: Vectors
    radius: float
    certified: NDArray[np.bool_]


class Adapter(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Maps a new model's embeddings into an old model's space. Similarity is the cosine.

    Options left at "auto" are chosen on held-out pairs. If all are, "no adapter" competes too.

    Args:
        center: Rotate about the means.
        identity_prior: Lean toward changing nothing. For related models of equal width.
        whiten: Even out both spaces' variances before rotating.
        residual: A correction to the rotation: "ridge", "mlp" or None.
        old_model: A name for it, which is saved and checked on loading. So is `new_model`.

    Example:
        >>> new = [[1, 0], [0, 1], [3, 4]]
        >>> old = [[0, 1], [1, 0], [4, 3]]
        >>> print(Adapter().fit(new, old).transform([[8, 6]]).round(3))
        [[0.6 0.8]]
    """

    def __init__(
        self,
        *,
        center: Switch = "auto",
        identity_prior: Switch = "auto",
        whiten: Switch = "auto",
        residual: Literal["auto", "ridge", "mlp"] | None = "auto",
        old_model: str | None = None,
        new_model: str | None = None,
        seed: int = 0,
        progress: bool = False,
    ) -> None:
        self.center, self.identity_prior = center, identity_prior
        self.whiten, self.residual = whiten, residual
        self.old_model, self.new_model = old_model, new_model
        self.seed, self.progress = seed, progress

    def fit(self, new: Any, old: Any, *, groups: Any = None) -> Self:
        """Row i of both must embed the same item. Mapped files are read a block at a time.

        Args:
            groups: Each item's identity, if several share one, as photos of a person do. Without
                it, the held-out measurements would be too good.
        """
        pairs = self._read(new, old, groups, None)
        self._fit: Fit | None = self._solve(pairs)
        self._pairs: Pairs | None = pairs
        return self

    def fit_files(
        self,
        new: str | Path,
        old: str | Path,
        *,
        groups: Any = None,
        cluster: Cluster | None = None,
    ) -> Self:
        """As `fit`, from two files, or from two folders whose shards have the same names.

        Args:
            groups: For the rows of all shards, in the order of their names, as in 9, 10, 11.
        """
        self._check_options()
        pairs = read_pairs(self, Path(new), Path(old), groups, cluster)
        self._fit, self._pairs = self._solve(pairs), pairs
        return self

    def partial_fit(self, new: Any, old: Any, *, groups: Any = None) -> Self:
        """Adds pairs. The map is solved when it is next used, and is that of one `fit` on all."""
        if self.__sklearn_is_fitted__() and self._pairs is None:
            raise ValueError("a loaded adapter has no pairs to add to; call fit on all of them")
        pairs = self._read(new, old, groups, getattr(self, "_pairs", None), is_part=True)
        self._pairs, self._fit = pairs, None
        return self

    def transform(self, new: Any, *, documents: bool = False, lengths: bool = False) -> Any:
        """Unit vectors in the old space, in float32. It warns if they look like another model's.

        A tensor on a GPU gives one, and all else gives a NumPy array.

        Args:
            documents: For vectors that join the old gallery. As queries they would outscore it.
            lengths: Restores the old model's, for a gallery that is searched by distance.
        """
        rows, fitted = self._checked("new", new, "new", may_stay=True), self._fitted.choice.map
        shape, work = (len(rows), len(fitted.offset)), Placement.of("new", [rows])
        result = rows.new_empty(shape).float() if work.is_gpu else np.empty(shape, np.float32)
        on_gpu = fitted.on_gpu(work) if work.is_gpu and not (documents or lengths) else None
        for span in spans(len(rows), max(fitted.matrix.shape)):
            if on_gpu:
                result[span] = on_gpu(unit_rows_on_gpu("new", rows, span))
            else:
                block = self._fitted.mapped("new", rows, span, documents=documents, lengths=lengths)
                result[span] = work.place(block) if work.is_gpu else block
        return result

    def transform_files(
        self,
        new: str | Path,
        output: str | Path,
        *,
        documents: bool = False,
        lengths: bool = False,
        cluster: Cluster | None = None,
    ) -> int:
        """From a file to a file, or from a folder of shards to a new one. Returns the rows."""
        options = {"documents": documents, "lengths": lengths}
        return write_mapped(self, Path(new), Path(output), options, cluster)

    @property
    def old_length_(self) -> float | None:
        """The median length of the old model's vectors. Early files have none."""
        return self._fitted.lengths.usual if self._fitted.lengths else None

    @property
    def choice_(self) -> str:
        return self._fitted.choice.name

    @property
    def trials_(self) -> dict[str, float]:
        """For each candidate, the share of the old model's contrast that held-out pairs keep."""
        return dict(self._fitted.choice.trials)

    @property
    def rigidity_(self) -> Rigidity | None:
        """None with under 30 distinct pairs or about ten groups, where nothing is held out."""
        return self._fitted.rigidity

    @property
    def n_pairs_(self) -> int:
        return self._fitted.pairs

    @property
    def n_features_in_(self) -> int:
        return len(self._fitted.choice.map.matrix)

    def pairs_needed(self, *, excess: float = 0.01, confidence: float = 0.95) -> PairsNeeded:
        """For a rotation whose own error adds at most `excess` to a query's squared distance."""
        if self.rigidity_ is None:
            raise ValueError(
                f"this needs a fit on {FEWEST_TO_HOLD_OUT} distinct pairs or more, in enough groups"
            )
        excess = check_number("excess", excess, "(0, 4]")
        confidence = check_number("confidence", confidence, "(0, 1)")
        return count_pairs(self.rigidity_, self._widths, excess, confidence)

    def certify(self, new: Any, gallery: Any, *, confidence: float = 0.95) -> Matches:
        """Searches the old model's `gallery`, and says which matches that model would share.

        Of queries like the pairs, at most 1 − `confidence` are both certified and differ.
        """
        queries = as_rows("new", self.transform(new))
        rows = self._checked("gallery", gallery, "old")
        radius, (found, scores) = self._radius(confidence), nearest(queries, rows, 1)
        room = margins(queries, rows, found[:, 0])
        return Matches(found[:, 0], scores[:, 0], room, radius, room > radius)

    def to_matrix(self) -> tuple[Vectors, Vectors]:
        """W and b: a new embedding q, at unit length, maps to the direction of `q @ W + b`."""
        if (fitted := self._fitted.choice.map).hidden is not None:
            raise ValueError('an MLP is no matrix; fit with residual="ridge" or None')
        return fitted.matrix.copy(), fitted.offset.copy()

    def to_faiss(self, index: Any) -> Any:
        """A faiss index that takes new embeddings, and searches `index`, which holds old ones.

        Its `add` puts them into `index` as documents. If you read it back from a file, pass it
        through here again before you add to it.
        """
        from stanchion.serve.embeddings._faiss import adapted_index

        as_documents = partial(self.transform, documents=True)
        return adapted_index(index, *self.to_matrix(), self._fitted.lengths, as_documents)

    def save(self, path: str | Path) -> None:
        self._fitted.save(path, self.get_params() | {"progress": False})

    @classmethod
    def load(
        cls, path: str | Path, *, old_model: str | None = None, new_model: str | None = None
    ) -> Self:
        """Name the models that you run, and an adapter that was made for others is refused."""
        fit, options = Fit.load(path)
        for side, other, name in [("old", "new", old_model), ("new", "old", new_model)]:
            if name is not None and name != (saved := options[f"{side}_model"]):
                hint = ". Were old and new swapped?" * (name == options[f"{other}_model"])
                made_for = f"the {side} model {saved}" if saved else f"an unnamed {side} model"
                raise ValueError(f"{path} was made for {made_for}, not for {name}{hint}")
        adapter = cls(**options)
        adapter._fit, adapter._pairs = fit, None
        return adapter

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        tags.target_tags.single_output = False
        return tags

    @property
    def _n_features_out(self) -> int:
        return self._widths[1]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_pairs")

    @property
    def _fitted(self) -> Fit:
        check_is_fitted(self)
        if self._fit is None:
            assert self._pairs is not None
            self._fit = self._solve(self._pairs)
        return self._fit

    @property
    def _widths(self) -> tuple[int, int]:
        return self.n_features_in_, len(self._fitted.choice.map.offset)

    def _radius(self, confidence: float) -> float:
        shifts = self._fitted.choice.shifts
        rank = math.ceil(
            check_number("confidence", confidence, "(0, 1)") * (len(shifts) + 1) - 1e-9
        )
        return float(shifts[rank - 1]) if rank <= len(shifts) else math.inf

    def _checked(
        self, name: str, value: Any, side: Literal["new", "old"], *, may_stay: bool = False
    ) -> Any:
        """As an array, or if it `may_stay` on its GPU, as a tensor."""
        if may_stay and (work := Placement.of(name, [value])).is_gpu:
            require_rows(name, rows := work.floats(name, value))
        else:
            rows = as_rows(name, value)
        self._require_width(name, rows, *self._widths[:: 1 if side == "new" else -1])
        if cause := self._fitted.signature.mismatch(spread_rows(name, rows), side):
            message = f"{name} should hold the {side} model's embeddings, but {cause}"
            warnings.warn(message, MismatchWarning, stacklevel=3)
        return rows

    @staticmethod
    def _require_width(name: str, rows: Any, width: int, other_width: int) -> None:
        if (found := rows.shape[1]) != width:
            hint = ", as the other model's do. Were old and new swapped?" * (found == other_width)
            raise ValueError(f"rows of {name} must have {width:,} columns, got {found:,}{hint}")

    def _read(
        self, new: Any, old: Any, groups: Any, earlier: Pairs | None, *, is_part: bool = False
    ) -> Pairs:
        work = Placement.of("new", [new]).gpu_or_host
        new, old = as_pairs(new, old)
        widths = earlier.moments.xy.shape if earlier else (new.shape[1], old.shape[1])
        self._require_width("new", new, *widths)
        self._require_width("old", old, *widths[::-1])
        self._check_options(is_square=widths[0] == widths[1])
        groups = None if groups is None else as_labels("groups", groups, len(new))
        pairs = Pairs.read(new, old, groups, earlier, self.seed, self.progress, work)
        if is_part and len(new) >= _FEWEST_TO_CHECK_ALONE:  # among the rest, it would not show
            require_related(spread_rows("pairs", new), spread_rows("pairs", old))
        return pairs

    def _check_options(self, *, is_square: bool = True) -> None:
        """Before the long read."""
        self._recipes(is_square)
        check_integer("seed", self.seed, 0)
        for name in ("old_model", "new_model"):
            if not isinstance(value := getattr(self, name), str | None):
                raise TypeError(f"{name} must be text, got {value!r}")

    def _solve(self, pairs: Pairs) -> Fit:
        is_square = pairs.new.shape == pairs.old.shape
        is_free = {self.center, self.identity_prior, self.whiten, self.residual} == {"auto"}
        return Fit.of(
            pairs,
            self._recipes(is_square),
            try_mlp=self.residual == "auto",
            try_nothing=is_square and is_free,
            seed=self.seed,
        )

    def _recipes(self, is_square: bool) -> list[Recipe]:
        choices = []
        for name in ("center", "identity_prior", "whiten"):
            if (value := getattr(self, name)) not in ("auto", False, True):
                raise ValueError(f'{name} must be True, False or "auto", got {value!r}')
            choices.append([False, True] if value == "auto" else [bool(value)])
        if not is_square:
            if choices[1] == [True]:
                raise ValueError("identity_prior needs models of equal width")
            choices[1] = [False]
        ridges = {"auto": (None, *_RIDGES), "ridge": _RIDGES, "mlp": (None,), None: (None,)}
        if self.residual not in tuple(ridges):
            raise ValueError(
                f'residual must be "auto", "ridge", "mlp" or None, got {self.residual!r}'
            )
        return [
            Recipe(center, prior, whiten, ridge, self.residual == "mlp")
            for ridge in ridges[self.residual]
            for whiten, prior, center in itertools.product(*choices[::-1])
            # A ridge residual would undo the whitening.
            if not (whiten and ridge and len(choices[2]) > 1)
        ]
