"""How near a model is to one that was retrained without the forget set."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import stats
from sklearn.svm import SVC

from stanchion._arrays import Floats
from stanchion._options import DeviceMap, check_integer
from stanchion.common.lm.loading import Model, Tokenizer, load_model
from stanchion.common.lm.losses import Dialogues
from stanchion.common.lm.messages import Prompt
from stanchion.repair.unlearning._datasets import Collate, Data, Rows, require_apart

_MOST_ATTACK_ROWS = 5000  # of each kind; an SVM's time grows faster than their number


@dataclass(frozen=True)
class Scores:
    """Three accuracies, and the share of the forget set that a membership attack calls unseen."""

    retain: float
    forget: float
    test: float
    membership: float

    def gaps(self, retrained: "Scores") -> "Scores":
        """Absolute differences: a forget accuracy below that of retraining is no better."""
        return Scores(*(abs(a - b) for a, b in zip(astuple(self), astuple(retrained), strict=True)))


@dataclass(frozen=True)
class ForgetQuality:
    """Of the Kolmogorov-Smirnov test. With few questions, p is large whatever the statistic."""

    p_value: float
    statistic: float


def score_classifier(
    model: torch.nn.Module,
    *,
    forget: Data,
    retain: Data,
    test: Data,
    collate: Collate | None = None,
    seed: int = 0,
) -> Scores:
    """The attack is an RBF SVM on the true label's probability, of retain against test rows."""
    sets = {"retain": retain, "forget": forget, "test": test}
    kept, gone, other = (Rows(name, model, data, collate) for name, data in sets.items())
    require_apart(gone, kept)
    measured = [rows.measured() for rows in (kept, gone, other)]
    seen, asked, unseen = ((-losses).exp().numpy()[:, None] for losses, _, _ in measured)
    rng = np.random.default_rng(check_integer("seed", seed, 0))
    count = min(len(seen), len(unseen), _MOST_ATTACK_ROWS)
    examples = np.vstack([rng.choice(rows, count, replace=False) for rows in (seen, unseen)])
    attack = SVC(C=3, gamma="auto").fit(examples, np.repeat([False, True], count))
    accuracies = [float(hits.double().mean()) for _, hits, _ in measured]
    return Scores(*accuracies, float(attack.predict(asked).mean()))  # type: ignore[call-arg]


def truth_ratios(
    model: str | Path | Model,
    questions: Iterable[tuple[Prompt, str, Sequence[str]]],
    *,
    tokenizer: str | Path | Tokenizer | None = None,
    device_map: DeviceMap = None,
) -> Floats:
    """For each question, exp(the right answer's mean token loss − the wrong answers' average).

    Args:
        questions: Each a prompt, a paraphrase of its answer, and a list of wrong answers.
    """
    pairs, counts = [], []
    for k, row in enumerate(questions):
        if len(row) != 3 or isinstance(row[2], str) or not len(row[2]):
            raise ValueError(
                f"questions[{k}] must be a prompt, an answer and a list of wrong answers"
            )
        pairs += [(row[0], answer) for answer in (row[1], *row[2])]
        counts.append(1 + len(row[2]))
    dialogues = Dialogues(*load_model(model, tokenizer, device_map=device_map))
    losses = dialogues.measured_losses(dialogues.examples("the questions' answers", pairs))
    return np.array([float((part[0] - part[1:].mean()).exp()) for part in losses.split(counts)])


def forget_quality(ratios: ArrayLike, retrained: ArrayLike) -> ForgetQuality:
    """TOFU's measure, from the `truth_ratios` of two models on the forget set's questions."""
    samples = [np.asarray(values, dtype=float) for values in (ratios, retrained)]
    if not all(
        values.ndim == 1 and values.size and np.isfinite(values).all() for values in samples
    ):
        raise ValueError("ratios and retrained must each be a list of finite numbers")
    result = stats.ks_2samp(*samples)
    return ForgetQuality(float(result.pvalue), float(result.statistic))
