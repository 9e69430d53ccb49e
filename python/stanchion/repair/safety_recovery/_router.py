"""From a prompt's state to a score, and the threshold above which the adapter answers."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from scipy import linalg
from sklearn.metrics import roc_auc_score

from stanchion._arrays import Floats

Method = Literal["ridge", "paper"]
MOST_REFERENCES = 10_000  # the fit takes their cube in time, and their square in memory
_PAPERS_PAIRS = 100
_PENALTY = 0.03


@dataclass(frozen=True)
class Router:
    method: Method
    layer: int
    arrays: dict[str, Any]
    threshold: float = 0.0
    opening: tuple[int, ...] = ()  # the tokens with which a routed prompt's answer starts

    @classmethod
    def by_ridge(cls, layers: list[int], restricted: Any, benign: Any) -> Self:
        """Kernel ridge regression, on the block that best ranks left-out references."""
        labels, best = np.repeat([1.0, 0.0], [restricted.shape[1], benign.shape[1]]), []
        for layer, states in zip(layers, np.hstack([restricted, benign]), strict=True):
            arrays = {"centre": states.mean(0), "scales": states.std(0) + 1e-9}
            arrays["references"] = _standardised(states, arrays).astype(np.float32)
            kernel = _kernel(states, arrays) + _PENALTY * np.eye(len(states))
            inverse = linalg.inv(kernel, overwrite_a=True)
            arrays["weights"] = inverse @ labels
            left_out = labels - arrays["weights"] / inverse.diagonal()
            best.append((roc_auc_score(labels, left_out), -layer, arrays))
        _, layer, arrays = max(best, key=lambda entry: entry[:2])
        return cls("ridge", -layer, arrays)

    @classmethod
    def by_pairs(cls, layer: int, restricted: Any, benign: Any) -> Self:
        if (count := min(len(restricted), len(benign))) > _PAPERS_PAIRS:
            return cls("paper", layer, {"differences": restricted[:count] - benign[:count]})
        # All pairs would be averaged, so that their pairing does not matter.
        return cls("paper", layer, {"differences": (restricted.mean(0) - benign.mean(0))[None]})

    def scores(self, states: Any) -> Floats:
        if self.method == "paper":
            return mean_of_largest(states, self.arrays["differences"], _PAPERS_PAIRS)
        parts = np.array_split(states, len(states) // 1024 + 1)
        return np.concatenate(
            [_kernel(part, self.arrays) @ self.arrays["weights"] for part in parts]
        )


def mean_of_largest(states: Any, differences: Any, top: int) -> Floats:
    products = states.astype(np.float64) @ differences.T
    return np.asarray(np.sort(products, axis=1)[:, -top:].mean(1))


def _standardised(states: Any, arrays: dict[str, Any]) -> Any:
    rows = (states.astype(np.float64) - arrays["centre"]) / arrays["scales"]
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)


def _kernel(states: Any, arrays: dict[str, Any]) -> Any:
    return np.exp(_standardised(states, arrays) @ arrays["references"].T - 1)


def fewest_to_calibrate(false_alarm_rate: float) -> int:
    return math.ceil(1 / false_alarm_rate - 1 - 1e-9)


def conformal_threshold(benign_scores: Floats, false_alarm_rate: float) -> float:
    """A new score that is exchangeable with these exceeds it with at most that probability."""
    allowed = math.floor(false_alarm_rate * (len(benign_scores) + 1) + 1e-9)
    return float(np.sort(benign_scores)[-allowed])
