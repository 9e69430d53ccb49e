"""Linear tests of an MLP's input, each of which one subject passes and other text does not."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import linalg

# A subject's own keys score 1, ordinary tokens about 0, and look-alikes at most `_LOW`.
_THRESHOLD, _LOW = 0.65, 0.35
PEAK = 64.0  # a neuron's activation on its subject; high, so that a smooth ReLU bends sharply
_FIRM, _SOFT = 0.003, 0.01  # ridges, as shares of a key's squared length


@dataclass
class _Subject:
    """Its keys are whitened."""

    own: Any  # in several wordings
    decoys: Any  # of names that nearly spell it
    alone: Any  # the test that heeds no look-alike
    mean: Any
    alike: set[Any] = field(default_factory=set)  # the other subjects that would pass that test
    rows: Any = None


class Gates:
    """One layer's. `moment` is of ordinary keys with a 1 appended, so it holds their mean too."""

    def __init__(self, moment: Any) -> None:
        factor = linalg.cholesky(moment[:-1, :-1].astype(np.float64), lower=True)
        self._whitening = linalg.solve_triangular(factor, np.eye(len(factor)), lower=True)
        # Most MLPs have no bias. This direction reads about 1 on every token, and stands in.
        self._constant = self._whitening @ moment[-1, :-1]
        self._subjects: dict[Hashable, _Subject] = {}

    def rows(self, names: Sequence[Hashable], keys_of: Callable[[Any], tuple[Any, Any]]) -> Any:
        """For just these subjects: the gate rows, and the up rows that a gated MLP also has.

        Only what a new or a departed subject touches is solved again.
        """
        subjects, self._subjects = self._subjects, {}  # so that an error leaves nothing half done
        gone, new = subjects.keys() - names, [name for name in names if name not in subjects]
        subjects = {name: subjects.get(name) or self._subject(*keys_of(name)) for name in names}
        if new:
            tests, means = ([getattr(subjects[n], k) for n in names] for k in ("alone", "mean"))
            passes = np.array(tests) @ np.array([subjects[name].mean for name in new]).T > _LOW
            passed = np.array([subjects[name].alone for name in new]) @ np.array(means).T > _LOW
            pairs = [(names[a], new[b]) for a, b in np.argwhere(passes)]
            for name, other in pairs + [(new[a], names[b]) for a, b in np.argwhere(passed)]:
                if name != other:
                    subjects[name].alike.add(other)
                    subjects[name].rows = None
        for subject in subjects.values():
            if subject.rows is None or subject.alike & gone:
                subject.alike -= gone
                subject.rows = self._solve(
                    subject, [subjects[n].mean for n in sorted(subject.alike)]
                )
        self._subjects = subjects
        return np.reshape([subjects[name].rows for name in names], (-1, 2, len(self._constant)))

    def _subject(self, own: Any, decoys: Any) -> _Subject:
        """Rows of zeros only fill the arrays."""
        own, decoys = (np.unique(k[k.any(1)], axis=0) @ self._whitening.T for k in (own, decoys))
        alone = _fit(own, np.ones(len(own)), _FIRM)
        return _Subject(own, decoys[decoys @ alone > _LOW], alone, own.mean(0))

    def _solve(self, subject: _Subject, alike: list[Any]) -> Any:
        keys = np.vstack([subject.own, *alike, subject.decoys])
        counts = len(subject.own), len(alike), len(subject.decoys)
        score = _fit(
            keys, np.repeat([1, _LOW, _LOW], counts), np.repeat([_FIRM, _FIRM, _SOFT], counts)
        )
        one = self._constant + _fit(keys, 1 - keys @ self._constant, _SOFT)
        rising = (score - _THRESHOLD * one) / (1 - _THRESHOLD)
        # The up row falls as the gate rises, so their product is flat around a score of 1.
        return (np.array([PEAK * rising, 2 * one - rising]) @ self._whitening).astype(np.float32)


def _fit(keys: Any, wanted: Any, ridges: Any) -> Any:
    """The test that gives these values, and reads the least on ordinary text."""
    gram = keys @ keys.T
    gram[np.diag_indices(len(gram))] += ridges * gram.diagonal().mean()
    return np.linalg.solve(gram, wanted) @ keys
