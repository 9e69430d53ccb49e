"""How well a model holds some facts, and what else it kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stanchion._options import DeviceMap
from stanchion.common.lm.batching import Tokens, passes
from stanchion.common.lm.loading import Model, Tokenizer, load_model
from stanchion.common.lm.runner import TRIAL_TEXT
from stanchion.common.lm.tree import TokenTree
from stanchion.common.progress import track
from stanchion.common.statistics import Estimate, share
from stanchion.common.training import inference
from stanchion.repair.editing._answers import continuations
from stanchion.repair.editing._facts import Fact, Facts, map_or_name_problems, read_facts
from stanchion.repair.editing._moments import Text, windows
from stanchion.repair.editing._network import Network
from stanchion.repair.editing._prompts import Encoder, Line, style_of

PERPLEXITY_TOKENS = 20_000


@dataclass(frozen=True)
class Evaluation:
    """Shares, averaged within each fact first. One is None if no fact has the fields for it.

    A model prefers the answer with the lower mean negative log-likelihood per token.

    Attributes:
        efficacy: Prompts after which the new answer is preferred to `target_true`.
        generalization: The same for paraphrases.
        specificity: Neighbouring prompts after which their own answer is preferred to the new one.
        generated: Prompts after which greedy decoding writes the new answer, as in `Answer`.
        generated_on_paraphrases: The same for paraphrases.
        token_accuracy: The new answer's tokens that come first, given those before them.
        perplexity: On the text, if one was given.
    """

    facts: int
    efficacy: Estimate | None
    generalization: Estimate | None
    specificity: Estimate | None
    generated: Estimate
    generated_on_paraphrases: Estimate | None
    token_accuracy: Estimate
    perplexity: float | None


class _Score(NamedTuple):
    surprise: float
    accuracy: float


def evaluate(
    model: str | Path | Model,
    facts: Facts,
    *,
    tokenizer: str | Path | Tokenizer | None = None,
    device_map: DeviceMap = None,
    chat: bool | None = None,
    text: Text | None = None,
    max_tokens: int = PERPLEXITY_TOKENS,
    progress: bool = False,
) -> Evaluation:
    """Scores a model as it is, edited by any method or not at all.

    Args:
        chat: Whether prompts go through the chat template; by default if there is one.
        text: For the perplexity. Use other text than the editor's statistics came from.
        max_tokens: How much of the text's start to read.
    """
    if not (chosen := read_facts(facts)):
        raise ValueError("facts must not be empty")
    model, tokenizer = load_model(model, tokenizer, device_map=device_map)
    encoder = Encoder(model, tokenizer, style_of(tokenizer, chat))
    # No map is edited here, so none has to be found.
    network = Network(model, "", encoder.plain(TRIAL_TEXT))
    pieces = None if text is None else windows(encoder, text, max_tokens)
    lines = map_or_name_problems(
        lambda fact: {pair: encoder.line(*pair) for pair in _pairs(fact)},
        chosen,
        place=lambda fact: fact.source,
    )
    pending = track(lines, "Scoring", unit="fact", progress=progress)
    with inference(model):
        batches = passes((item for of_fact in pending for item in of_fact.items()), _size)
        scores = {
            pair: score
            for batch in batches
            for (pair, _), score in zip(batch, _score(network, [x for _, x in batch]), strict=True)
        }
        perplexity = None if pieces is None else _perplexity(network, pieces, progress)
    asked = [(prompt, f.target_new) for f in chosen for prompt in (f.prompt, *f.paraphrases)]
    written = {pair: scores[pair].accuracy == 1 for pair in asked}
    if encoder.prompter:  # a reply may lead up to its answer
        replies = continuations(encoder, network, asked, "Replies", progress)
        written = {pair: holds for pair, (_, holds) in zip(asked, replies, strict=True)}

    def prefers(prompt: str, answer: str, other: str) -> bool:
        return scores[prompt, answer].surprise < scores[prompt, other].surprise

    def mean(per_fact: list[list[bool]]) -> Estimate | None:
        means = [np.mean(values) for values in per_fact if values]
        return share(np.array(means)) if means else None

    changed = [
        (f, f.target_true) for f in chosen if f.target_true and f.target_true != f.target_new
    ]
    accuracies = np.array([scores[f.prompt, f.target_new].accuracy for f in chosen])
    return Evaluation(
        len(chosen),
        mean([[prefers(f.prompt, f.target_new, true)] for f, true in changed]),
        mean([[prefers(p, f.target_new, true) for p in f.paraphrases] for f, true in changed]),
        mean(
            [
                [prefers(*n, f.target_new) for n in f.neighbors if n[1] != f.target_new]
                for f in chosen
            ]
        ),
        share(np.array([written[f.prompt, f.target_new] for f in chosen], float)),
        mean([[written[p, f.target_new] for p in f.paraphrases] for f in chosen]),
        share(accuracies),
        perplexity,
    )


def log_probabilities(network: Network, window: Tokens, count: int = 0) -> Tensor:
    """The distributions from which its last `count` tokens come; by default all but the first."""
    inputs = {"input_ids": network.tensor([window]), "use_cache": False}
    return network.logits(inputs, np.arange(len(window) - 1)[-count:]).log_softmax(1)


def _pairs(fact: Fact) -> Iterator[tuple[str, str]]:
    for prompt in (fact.prompt, *fact.paraphrases):
        yield from ((prompt, answer) for answer in (fact.target_new, fact.target_true) if answer)
    for prompt, answer in fact.neighbors:
        yield from ((prompt, answer), (prompt, fact.target_new))


def _size(item: tuple[object, Line]) -> int:
    return sum(map(len, item[1])) // 2  # two answers usually share their prompt


def _score(network: Network, lines: Sequence[Line]) -> Iterator[_Score]:
    if not network.takes_tree(lines):
        for before, after, answer in lines:
            rows = log_probabilities(network, before + after + answer, len(answer)).cpu().numpy()
            yield _Score(
                -rows[range(len(answer)), answer].mean(), np.mean(rows.argmax(1) == answer)
            )
        return
    tree = TokenTree()
    paths = [tree.plant(x.before + x.after + x.answer[:-1])[-len(x.answer) :] for x in lines]
    nodes = np.unique(np.concatenate(paths))
    table = network.logits(network.inputs(tree), nodes).log_softmax(1).cpu().numpy()
    best = table.argmax(1)
    for path, line in zip(paths, lines, strict=True):
        rows = np.searchsorted(nodes, path)
        yield _Score(-table[rows, line.answer].mean(), np.mean(best[rows] == line.answer))


def _perplexity(network: Network, pieces: list[Tokens], progress: bool) -> float:
    surprises = []
    for window in track(pieces, "Perplexity", unit="window", progress=progress):
        if len(window) > 1:
            table = log_probabilities(network, window)
            surprises.append(-table[range(len(table)), window[1:]].cpu())
    return float(torch.cat(surprises).double().mean().exp())
