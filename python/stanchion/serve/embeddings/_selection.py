"""Chooses a map by how clearly each held-out query finds its own item in the old space."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stanchion.serve.embeddings._maps import Fitter, Map, Recipe, identity, with_mlp
from stanchion.serve.embeddings._pairs import Pairs
from stanchion.serve.embeddings._vectors import Vectors

NO_ADAPTER = "no adapter"
_FEWEST_FOR_AN_MLP = 1000
_TIE = 0.01


@dataclass(frozen=True)
class Choice:
    name: str
    trials: dict[str, float]
    map: Map  # of all the pairs
    shifts: Vectors  # from each held-out pair's mapped new embedding to its old one, rising
    agreement: float = 1.0  # the slope of those old embeddings on the mapped ones


def choose(
    pairs: Pairs,
    recipes: Sequence[Recipe],
    trained: Callable[[bool], Fitter],
    *,
    try_mlp: bool,
    try_nothing: bool,
    seed: int,
) -> Choice:
    """`recipes` run from the simplest, which wins a tie, and stands if nothing can be held out.

    `trained` gives the fitter of the training moments, centred or not.
    """
    count = pairs.held_out

    def on_all(recipe: Recipe) -> Map:
        fitted = Fitter(pairs.moments, center=recipe.center).fit(recipe)
        return with_mlp(fitted, pairs.new, pairs.old, seed) if recipe.mlp else fitted

    if not count:
        return Choice(str(recipes[0]), {}, on_all(recipes[0]), np.zeros(0, np.float32))
    old = pairs.old[:count]
    ceiling = np.maximum(_contrasts(old, old), 1e-9)
    scores: dict[Recipe | None, Vectors] = {}
    shifts: dict[Recipe | None, Vectors] = {}
    slopes: dict[Recipe | None, float] = {}

    def attempt(recipe: Recipe | None) -> None:
        fitted = trained(recipe.center).fit(recipe) if recipe else identity(pairs.old.shape[1])
        if recipe and recipe.mlp:
            fitted = with_mlp(fitted, pairs.new[count:], pairs.old[count:], seed)
        queries = fitted(pairs.new[:count])
        scores[recipe] = np.minimum(_contrasts(queries, old) / ceiling, 1)
        shifts[recipe] = np.sort(np.linalg.norm(queries - old, axis=1))
        queries -= queries.mean(0)
        slopes[recipe] = float(np.vdot(queries, old) / (np.vdot(queries, queries) + 1e-30))

    for recipe in [*([None] if try_nothing else []), *recipes]:
        attempt(recipe)
    enough = max(score.mean() for score in scores.values()) - _TIE
    best = next(recipe for recipe, score in scores.items() if score.mean() >= enough)
    if try_mlp and best and len(pairs.new) >= _FEWEST_FOR_AN_MLP and enough < 1 - 2 * _TIE:
        attempt(network := replace(best, ridge=None, mlp=True))
        if scores[network].mean() > enough + 2 * _TIE:  # clearly, as it cannot be exported
            best = network
    trials = {str(recipe or NO_ADAPTER): float(score.mean()) for recipe, score in scores.items()}
    final = on_all(best) if best else identity(pairs.old.shape[1])
    return Choice(str(best or NO_ADAPTER), trials, final, shifts[best], slopes[best])


def _contrasts(queries: Vectors, gallery: Vectors) -> Vectors:
    """By how many deviations each query's own row stands above the other rows.

    Ranks would say too little on a few dozen rows, and the cosine favours maps that blur.
    """
    scores = queries @ gallery.T
    others = scores[~np.eye(len(scores), dtype=bool)].reshape(len(scores), -1)
    return np.asarray((scores.diagonal() - others.mean(1)) / (others.std(1) + 1e-6))
