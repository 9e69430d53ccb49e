"""A quick comparison of layers and λ on a sample of the facts."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from stanchion._options import DeviceMap, check_integer, check_number
from stanchion.common.lm.loading import Model, Tokenizer, load_model
from stanchion.common.progress import track
from stanchion.common.training import inference
from stanchion.repair.editing import _moments
from stanchion.repair.editing._editor import Editor
from stanchion.repair.editing._evaluation import evaluate, log_probabilities
from stanchion.repair.editing._facts import Fact, Facts, read_facts
from stanchion.repair.editing._locator import Locator, spread
from stanchion.repair.editing._regularization import default_regularization, rounded
from stanchion.repair.editing._rewriter import Rewriter
from stanchion.repair.editing._targets import Descent, limits_of

_FACTORS = (1 / 3, 1, 3)
_HELD_OUT_TOKENS = 256
_UNSEEN_PREFIX = "Here is something that few people know. "


@dataclass(frozen=True)
class Trial:
    """`layers` and `regularization` can be passed to `Editor` as they are.

    Attributes:
        accuracy: The share of the new answers' tokens that come first, after the prompts and after
            the prompts behind a sentence that the editor never saw.
        drift: The KL divergence from the unedited model on held-out text, in nats per token, scaled
            from the sample up to all the facts. 0.1 means a perplexity about 10% higher.
    """

    layers: tuple[int, ...]
    regularization: float
    accuracy: float
    drift: float


def search(
    model: str | Path | Model,
    facts: Facts,
    *,
    text: _moments.Text,
    tokenizer: str | Path | Tokenizer | None = None,
    device_map: DeviceMap = None,
    layer_choices: Sequence[int | Sequence[int]] | None = None,
    module: str | None = None,
    chat: bool | None = None,
    descent: Descent | None = None,
    sample: int = 32,
    max_drift: float = 0.1,
    max_tokens: int = _moments.MAX_TOKENS,
    cache: bool | str | Path = True,
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = False,
) -> list[Trial]:
    """Tries a rewrite of each choice of layers, at a third of, once and three times its default λ.

    The model is left as it was. The other arguments are those of `Editor`.

    Args:
        layer_choices: Each is a layer or several. By default three bands of layers.
        sample: How many of the facts to try.
        max_drift: Trials within it come first, by accuracy; then the others, by drift.
    """
    every = read_facts(facts)
    check_number("max_drift", max_drift, "(0, inf]")
    size = min(len(every), check_integer("sample", sample, 1))
    chosen = random.Random(check_integer("seed", seed, 0)).sample(every, size)
    model, tokenizer = load_model(
        model, tokenizer, device=device, device_map=device_map, dtype=dtype
    )
    default = Locator(model, tokenizer=tokenizer, module=module, chat=chat)
    default._requests(every)
    locators = [
        Locator(model, tokenizer=tokenizer, layers=choice, module=module, chat=chat)
        for choice in (layer_choices or _bands(default))
    ]
    # The editor will read the same start of the text, and find these statistics in the cache.
    budget = check_integer("max_tokens", max_tokens, 2)
    windows, held_out = _moments.windows_and_rest(default._encoder, text, budget, _HELD_OUT_TOKENS)
    windows = _moments.as_read(default._encoder, windows)
    with inference(model):
        before = log_probabilities(default._network, held_out)
    unseen = [replace(fact, prompt=_UNSEEN_PREFIX + fact.prompt) for fact in chosen]

    def trials(locator: Locator, moments: list[_moments.Matrix]) -> Iterator[Trial]:
        usual = default_regularization(locator, moments)
        found = locator.targets(chosen, descent=descent)
        limits = limits_of(descent, is_chat=locator.chat)
        for factor in _FACTORS:
            scale = rounded(factor * usual)
            writer = Rewriter.start(locator, moments, scale, limits, is_trial=True)
            writer.keep(chosen, found)
            editor = Editor._of(writer)
            try:
                editor.add(chosen)
                scores = evaluate(
                    model, map(_bare, chosen + unseen), tokenizer=tokenizer, chat=chat
                )
                with inference(model):
                    after = log_probabilities(locator._network, held_out)
            finally:
                editor.remove(editor.facts)
            drift = float((before.exp() * (before - after)).sum(1).mean()) * len(every) / size
            yield Trial(locator.layers, scale, scores.token_accuracy.value, drift)

    union = sorted({layer for locator in locators for layer in locator.layers})
    with inference(model):
        folder = _moments.cache_folder(cache)
        found = _moments.second_moments(default._network, union, windows, folder, progress)
    runs = (trials(each, [found[union.index(k)] for k in each.layers]) for each in locators)
    total = len(locators) * len(_FACTORS)
    done = track(chain.from_iterable(runs), "Trials", total=total, unit="trial", progress=progress)
    return sorted(done, key=lambda t: (max(t.drift, max_drift), -t.accuracy, t.drift))


def _bands(default: Locator) -> list[tuple[int, ...]]:
    last = max(0, len(default._network.blocks) - 2)
    band = partial(spread, default._network)
    bands = [band(0, last // 3), default.layers, band(last // 5, last * 4 // 5)]
    return list(dict.fromkeys(bands))


def _bare(fact: Fact) -> Fact:
    return Fact(fact.prompt, fact.subject, fact.target_new, source=fact.source)
