"""What a model writes after each prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stanchion.common.lm.loading import cache_argument
from stanchion.common.progress import track
from stanchion.common.training import inference
from stanchion.repair.editing._facts import Fact
from stanchion.repair.editing._locator import Locator
from stanchion.repair.editing._prompts import Line, passes

_TOKENS_PAST_THE_ANSWER = 4


@dataclass(frozen=True)
class Answer:
    """Greedy continuations of `prompt`. It `holds` if `after` starts with the new answer."""

    prompt: str
    target_new: str
    before: str
    after: str
    holds: bool


def continuations(
    locator: Locator, facts: Sequence[Fact], description: str, progress: bool
) -> list[tuple[str, bool]]:
    """Each prompt's greedy text, and whether it starts with the new answer."""
    locator._encoder.requests(facts)  # names the facts that are too long
    lines = [locator._encoder.line(fact.prompt, fact.target_new) for fact in facts]
    # Prompts of one length need no padding.
    by_length: dict[tuple[int, int], list[int]] = {}
    for index, line in enumerate(lines):
        length = len(line.before + line.after)
        count = min(len(line.answer) + _TOKENS_PAST_THE_ANSWER, locator._encoder.limit - length)
        by_length.setdefault((length, count), []).append(index)
    batches = [
        (batch, count)
        for (length, count), indices in by_length.items()
        for batch in passes(indices, lambda _, length=length: length)  # type: ignore[misc]
    ]
    found: dict[int, tuple[str, bool]] = {}
    with inference(locator.model):
        todo = track(batches, description, unit="batch", progress=progress)
        for batch, count in todo:
            written = _generate(locator, [lines[index] for index in batch], count)
            for index, tokens in zip(batch, written, strict=True):
                answer, end = lines[index].answer, locator.tokenizer.eos_token_id
                text = locator.tokenizer.decode(tokens[: [*tokens, end].index(end)])
                found[index] = text.strip(), tuple(tokens[: len(answer)]) == answer
    return [found[index] for index in range(len(lines))]


def _generate(locator: Locator, lines: list[Line], count: int) -> list[list[int]]:
    """Plain greedy decoding: `generate` would apply the penalties in the model's own settings."""
    name = cache_argument(locator.model) or "past_key_values"
    tokens = locator._network.tensor([line.before + line.after for line in lines])
    written, cache = [], None
    for _ in range(count):
        output = locator.model(input_ids=tokens, use_cache=True, logits_to_keep=1, **{name: cache})
        tokens, cache = output.logits[:, -1:].argmax(2).to(tokens.device), output[name]
        written.append(tokens)
    return torch.cat(written, 1).tolist()
