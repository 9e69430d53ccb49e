"""LightGBM on HELOC, explained by each estimator on one thread."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import lightgbm
import numpy as np
import shap
from sklearn.datasets import load_breast_cancer
from threadpoolctl import threadpool_limits

from stanchion._arrays import Floats
from stanchion.audit import shapley
from stanchion.common.files.tables import read_table
from stanchion.experiments._outcome import Setup

OURS, KERNEL = "amortiser", "shap Kernel"
_BACKGROUND = 100


class Credit:
    """The last fifth of the rows is only tested on. A quick run has breast cancer records."""

    def __init__(self, setup: Setup) -> None:
        if setup.quick:
            rows, labels = load_breast_cancer(return_X_y=True)
            rows = rows[:, :12]
        else:
            table = [row for _, row in read_table(setup.find("heloc"), ["riskperformance"])]
            labels = np.array([row.pop("RiskPerformance") == "Bad" for row in table])
            rows = np.array([[*row.values()] for row in table], float)
        split, self._setup = len(rows) * 4 // 5, setup
        self._train, self._test = rows[:split], rows[split:]
        options = {"objective": "binary", "num_leaves": 15, "verbose": -1, "num_threads": 1}
        self._model = lightgbm.train(options, lightgbm.Dataset(self._train, labels[:split]), 100)
        self._f = partial(self._model.predict, raw_score=True, num_threads=1)
        self._options: dict[str, Any] = {"samples": 10_000} if setup.quick else {}

    def against_tree_shap(self, seed: int) -> dict[str, Any]:
        background, started = self._background(seed), time.process_time()
        amortizer = shapley.Amortizer.fit(
            self._f, self._train, background, seed=seed, **self._options
        )
        seconds = time.process_time() - started
        amortizer.save(self._setup.runs / f"amortiser-{seed}.safetensors")
        found = shapley.fidelity(
            amortizer.explain(self._test).values, self._tree(background)(self._test)
        )
        return {"seconds": seconds, "own": asdict(amortizer.error), "test": asdict(found)}

    def estimators(self) -> dict[str, Any]:
        background, f = self._background(0), self._f
        amortizer = shapley.Amortizer.load(self._setup.runs / "amortiser-0.safetensors", f)
        kernel, tree = shap.KernelExplainer(f, background), self._tree(background)
        permutation, few = (
            shap.PermutationExplainer(f, background, seed=0),
            2 if self._setup.quick else 20,
        )
        estimators: dict[str, tuple[Callable[[Floats], Any], int]] = {
            OURS: (lambda rows: amortizer.explain(rows).values, len(self._test)),
            "sample": (lambda rows: shapley.sample(f, rows, background).values, few),
            "shap Tree": (tree, len(self._test)),
            KERNEL: (partial(kernel.shap_values, silent=True), few),
            "shap Kernel, all features": (
                partial(kernel.shap_values, l1_reg=False, silent=True),
                few,
            ),
            "shap Permutation": (lambda rows: permutation(rows, silent=True).values, few),
        }
        found = {}
        with threadpool_limits(1):
            for name, (explain, count) in estimators.items():
                rows = self._test[:count]
                explain(rows[:1])  # shap compiles on its first call
                singly = [_timed(explain, row[None])[0] for row in rows[: max(2, count // 4)]]
                seconds, values = _timed(explain, rows)
                found[name] = {
                    "single_ms": 1000 * float(np.median(singly)),
                    "batch_ms": 1000 * seconds / count,
                    "error": shapley.fidelity(values, tree(rows)).relative_error.value,
                }
        return found

    def variant(self, name: str) -> dict[str, Any]:
        amortizer = shapley.Amortizer.fit(self._f, self._train, variant=name, **self._options)
        metrics = shapley.evaluate(amortizer.explain, self._f, self._test[:200], self._train)
        medians = {metric: np.nanmedian(values) for metric, values in asdict(metrics).items()}
        return {"own": asdict(amortizer.error), "medians": medians}

    def _background(self, seed: int) -> Floats:
        return np.random.default_rng(seed).choice(self._train, _BACKGROUND, replace=False)

    def _tree(self, background: Floats) -> Callable[[Floats], Any]:
        tree = shap.TreeExplainer(self._model, background, feature_perturbation="interventional")
        return partial(tree.shap_values, check_additivity=False)


def _timed(explain: Callable[[Floats], Any], rows: Floats) -> tuple[float, Any]:
    started = time.perf_counter()
    values = explain(rows)
    return time.perf_counter() - started, values
