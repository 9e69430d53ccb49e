"""What a model writes after each prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from stanchion.common.lm.batching import passes
from stanchion.common.lm.messages import Sampling
from stanchion.common.progress import track
from stanchion.repair.editing._facts import Fact
from stanchion.repair.editing._locator import Locator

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
    prompts, end = [line.before + line.after for line in lines], locator.tokenizer.eos_token_id
    by_count: dict[int, list[int]] = {}
    for k, line in enumerate(lines):
        room = locator._encoder.limit - len(prompts[k])
        by_count.setdefault(min(len(line.answer) + _TOKENS_PAST_THE_ANSWER, room), []).append(k)
    batches = [
        (batch, Sampling(max_tokens=count))
        for count, rows in by_count.items()
        for batch in passes(rows, lambda k: len(prompts[k]))
    ]
    found: dict[int, tuple[str, bool]] = {}
    for batch, greedy in track(batches, description, unit="batch", progress=progress):
        drawn = locator._network.runner.draw([prompts[k] for k in batch], greedy, lambda *_: False)
        for k, (written, _) in zip(batch, drawn, strict=True):
            tokens, answer = written.tokens, lines[k].answer
            text = locator.tokenizer.decode(list(tokens[: [*tokens, end].index(end)]))
            found[k] = text.strip(), tokens[: len(answer)] == answer
    return [found[k] for k in range(len(lines))]
