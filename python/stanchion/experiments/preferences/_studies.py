"""People who chose between money now and more of it later."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from stanchion._arrays import Floats
from stanchion.common.files.fields import number_of
from stanchion.common.files.tables import read_table
from stanchion.experiments._outcome import Setup
from stanchion.experiments.preferences._simulations import CHOICES, IGNORED, OURS
from stanchion.train.preferences import estimate

NAMES = ("amasino", "kinley")
_COLUMNS = (
    *("subject", "chose_later", "rt_s", "amount_sooner", "amount_later"),
    *("delay_sooner_days", "delay_later_days"),
)
_TIMES = {"amasino": (0, np.inf), "kinley": (0.3, 10)}
_SUBSAMPLE = 5000


def measure(setup: Setup, name: str, seeds: Iterable[int]) -> dict[str, Any]:
    """Cosines to the mean of each person's own logistic fit, for two strengths of its penalty.

    People have no known mean, and the estimates are not told who chose what.
    """
    table = read_table(setup.find(f"intertemporal_{name}"), _COLUMNS)
    rows = np.array([[number_of(row, column) for column in _COLUMNS] for _, row in table], float)
    rows = rows[(_TIMES[name][0] <= rows[:, 2]) & (rows[:, 2] <= _TIMES[name][1])]
    rows = rows[np.isin(rows[:, 0], np.intersect1d(*(rows[rows[:, 1] == k, 0] for k in (0, 1))))]
    people, choices, times, sooner, later, first_day, last_day = rows.T
    features = np.stack([later - sooner, first_day - last_day], 1)
    features /= abs(features).max(0)

    def own_fits(inverse_penalty: float) -> Floats:
        model = LogisticRegression(C=inverse_penalty, fit_intercept=False, max_iter=1000)
        members = (people == person for person in np.unique(people))
        return np.array([model.fit(features[k], choices[k]).coef_[0] for k in members])

    def estimates(seed: int) -> dict[str, Floats]:
        some = np.random.default_rng(seed).permutation(len(rows))[:_SUBSAMPLE]
        plain, delayed = (
            estimate(choices[some], times[some], features=features[some], delay=delay, resamples=0)
            for delay in (0, None)
        )
        return {CHOICES: plain.bradley_terry, OURS: delayed.mean, IGNORED: plain.mean}

    found, fits = [*map(estimates, seeds)], {f"C = {c}": own_fits(c) for c in (100, 1)}
    targets = {label: each.mean(0) for label, each in fits.items()}
    cosines = {
        label: [{k: v @ goal / np.hypot(*v) / np.hypot(*goal) for k, v in f.items()} for f in found]
        for label, goal in targets.items()
    }
    whole = {
        label: estimate(choices, times, features=features, delay=delay, resamples=0)
        for label, delay in ((OURS, None), (IGNORED, 0))
    }
    return {
        "rows": len(rows),
        "people": len(np.unique(people)),
        "cosines": cosines,
        "timing": {
            label: {
                "boundary": e.boundary,
                "delay": e.delay,
                "length": np.hypot(*e.mean),
                "trimmed": e.trimmed,
            }
            for label, e in whole.items()
        },
        # Where people are nearly consistent, the penalty decides how long their fits are.
        "degrees_between_targets": np.ptp([np.degrees(np.arctan2(*t)) for t in targets.values()]),
        "growth_of_own_fits": np.median(np.divide(*(np.hypot(*f.T) for f in fits.values()))),
    }
