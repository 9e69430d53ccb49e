"""Linear tests of an MLP's input, each of which one subject passes and other text does not."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import linalg

# A subject's own keys score 1, ordinary tokens about 0, and look-alikes are held near `_LOW`.
_THRESHOLD, _LOW, _SLACK = 0.7, 0.45, 0.03
_ROUNDS = 3  # in each, the look-alikes that still score too high are held down
PEAK = 64.0  # a neuron's activation on its subject; high, so that a smooth ReLU bends sharply
_ON_THE_SINK = 0.15
# On the gate's own scale, which is 0 at the threshold.
_HELD, _TOO_HIGH = ((score - _THRESHOLD) / (1 - _THRESHOLD) for score in (_LOW, _LOW + _SLACK))
_FIRM, _SOFT = 0.003, 0.01  # ridges, as shares of a key's squared length


@dataclass
class _Subject:
    """Its keys are whitened."""

    own: Any  # in several wordings
    decoys: Any  # of names that nearly spell it
    rows: Any = None
    tests: list[Any] = field(default_factory=list)  # the gates that were tried on the others
    alike: set[Any] = field(default_factory=set)  # the other subjects that passed one of them


class Gates:
    """One layer's. `moment` is of ordinary keys, with the two marks of `second_moments`."""

    def __init__(self, moment: Any) -> None:
        factor = linalg.cholesky(moment[:-2, :-2].astype(np.float64), lower=True)
        self._whitening = linalg.solve_triangular(factor, np.eye(len(factor)), lower=True)
        # Most MLPs have no bias. This direction reads about 1 on every token, and stands in.
        self._constant = self._whitening @ moment[-2, :-2]
        # But not on a text's first token, which all others attend to. Gates must stay shut there.
        sink = self._whitening @ moment[-1, :-2] / moment[-1, -2]
        self._constant += max(0, _ON_THE_SINK - self._constant @ sink) * sink / (sink @ sink or 1)
        self._subjects: dict[Hashable, _Subject] = {}

    def rows(self, names: Sequence[Hashable], keys_of: Callable[[Any], tuple[Any, Any]]) -> Any:
        """For just these subjects: the gate rows, and the up rows that a gated MLP also has.

        Only what a new or a departed subject touches is solved again.
        """
        subjects, self._subjects = self._subjects, {}  # so that an error leaves nothing half done
        gone, new = subjects.keys() - names, [name for name in names if name not in subjects]
        subjects = {name: subjects.get(name) or self._subject(*keys_of(name)) for name in names}
        means = np.array([subjects[name].own.mean(0) for name in names])
        arrived = np.reshape(
            [subjects[name].own.mean(0) for name in new], (-1, len(self._constant))
        )
        for name, subject in subjects.items():
            is_met = any((arrived @ test > _TOO_HIGH).any() for test in subject.tests)
            if subject.rows is None or subject.alike & gone or is_met:
                self._solve(name, subject, names, means)
        self._subjects = subjects
        return np.reshape([subjects[name].rows for name in names], (-1, 2, len(self._constant)))

    def _subject(self, own: Any, decoys: Any) -> _Subject:
        """Rows of zeros only fill the arrays."""
        distinct = ({row.tobytes(): row for row in keys if row.any()} for keys in (own, decoys))
        rows = (
            np.reshape([each[k] for k in sorted(each)], (-1, own.shape[1])) for each in distinct
        )
        return _Subject(*(keys @ self._whitening.T for keys in rows))

    def _solve(self, name: Any, subject: _Subject, names: Sequence[Any], means: Any) -> None:
        own, decoys = subject.own, subject.decoys
        shut = -_THRESHOLD / (1 - _THRESHOLD) * self._constant  # the gate on ordinary text
        are_alike, are_near = np.zeros(len(means), bool), np.zeros(len(decoys), bool)
        subject.tests = []
        while True:
            keys = np.vstack([own, means[are_alike], decoys[are_near]])
            counts = len(own), are_alike.sum(), are_near.sum()
            wanted, ridges = (
                np.repeat(v, counts) for v in ([1, _HELD, _HELD], [_FIRM, _FIRM, _SOFT])
            )
            gate = shut + _fit(keys, wanted - keys @ shut, ridges)
            if len(subject.tests) == _ROUNDS:
                break
            subject.tests.append(gate)
            passing = means @ gate > _TOO_HIGH
            passing[names.index(name)] = False
            are_alike, are_near = are_alike | passing, are_near | (decoys @ gate > _TOO_HIGH)
            if len(own) + are_alike.sum() + are_near.sum() == len(keys):
                break
        one = self._constant + _fit(own, 1 - own @ self._constant, 10 * _FIRM)
        subject.alike = {names[k] for k in np.flatnonzero(are_alike).tolist()}
        # The up row falls as the gate rises, so their product is flat around a score of 1.
        subject.rows = (np.array([PEAK * gate, 2 * one - gate]) @ self._whitening).astype(
            np.float32
        )


def _fit(keys: Any, wanted: Any, ridges: Any) -> Any:
    """The test that gives these values, and reads the least on ordinary text."""
    gram = keys @ keys.T
    gram[np.diag_indices(len(gram))] += ridges * gram.diagonal().mean()
    return np.linalg.solve(gram, wanted) @ keys
