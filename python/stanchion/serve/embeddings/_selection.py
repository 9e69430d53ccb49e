"""Chooses a map by how well held-out queries find what the old model finds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from stanchion.serve.embeddings._maps import Fitter, Map, Recipe, identity, with_mlp
from stanchion.serve.embeddings._pairs import Pairs
from stanchion.serve.embeddings._vectors import Vectors

NO_ADAPTER = "no adapter"
_FEWEST_FOR_AN_MLP = 1000


@dataclass(frozen=True)
class Choice:
    name: str
    trials: dict[str, float]
    map: Map  # of all the pairs
    shifts: Vectors  # from each held-out pair's mapped new embedding to its old one, rising


def choose(
    pairs: Pairs, recipes: Sequence[Recipe], *, try_mlp: bool, try_nothing: bool, seed: int
) -> Choice:
    """`recipes` run from the simplest, which wins a tie, and stands if nothing can be held out."""
    count = pairs.held_out

    def on_all(recipe: Recipe) -> Map:
        fitted = Fitter(pairs.moments, center=recipe.center).fit(recipe)
        return with_mlp(fitted, pairs.new, pairs.old, seed) if recipe.mlp else fitted

    if not count:
        return Choice(str(recipes[0]), {}, on_all(recipes[0]), np.zeros(0, np.float32))
    judge, training = _Judge(pairs), pairs.training_moments()
    fitters = {center: Fitter(training, center=center) for center in {r.center for r in recipes}}
    scores: dict[Recipe | None, Vectors] = {}
    shifts: dict[Recipe | None, Vectors] = {}

    def attempt(recipe: Recipe | None) -> None:
        fitted = fitters[recipe.center].fit(recipe) if recipe else identity(pairs.old.shape[1])
        if recipe and recipe.mlp:
            fitted = with_mlp(fitted, pairs.new[count:], pairs.old[count:], seed)
        queries = fitted(pairs.new[:count])
        scores[recipe] = judge.reciprocal_ranks(queries)
        shifts[recipe] = np.sort(np.linalg.norm(queries - pairs.old[:count], axis=1))

    for recipe in [*([None] if try_nothing else []), *recipes]:
        attempt(recipe)
    best = max(scores, key=lambda recipe: scores[recipe].mean())
    if try_mlp and best and len(pairs.new) >= _FEWEST_FOR_AN_MLP and scores[best].min() < 1:
        attempt(network := replace(best, ridge=None, mlp=True))
        gains = scores[network] - scores[best]
        if gains.mean() > 2 * gains.std() / count**0.5:  # clearly, as it cannot be exported
            best = network
    trials = {str(recipe or NO_ADAPTER): float(ranks.mean()) for recipe, ranks in scores.items()}
    final = on_all(best) if best else identity(pairs.old.shape[1])
    return Choice(str(best or NO_ADAPTER), trials, final, shifts[best])


class _Judge:
    """The sample's old embeddings are the gallery. A query should find the old one's best match."""

    def __init__(self, pairs: Pairs) -> None:
        self._gallery, self._own = pairs.old, np.arange(pairs.held_out)
        self._wanted = self._scores(pairs.old[: pairs.held_out]).argmax(1)

    def reciprocal_ranks(self, queries: Vectors) -> Vectors:
        scores = self._scores(queries)
        ahead = scores > scores[self._own, self._wanted][:, None]
        return np.asarray(1 / (1 + np.count_nonzero(ahead, axis=1)))

    def _scores(self, queries: Vectors) -> Vectors:
        scores = queries @ self._gallery.T
        scores[self._own, self._own] = -np.inf  # finding itself is too easy to tell maps apart
        return scores
