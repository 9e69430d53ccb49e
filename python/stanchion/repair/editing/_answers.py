"""What a model writes after each prompt."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from stanchion.common.lm.batching import passes
from stanchion.common.lm.messages import Sampling
from stanchion.common.progress import track
from stanchion.repair.editing._facts import Fact
from stanchion.repair.editing._locator import Locator
from stanchion.repair.editing._network import Network
from stanchion.repair.editing._prompts import Encoder

_TOKENS_PAST_THE_ANSWER, _REPLY_TOKENS = 4, 16
_TAKEN_BACK = re.compile(r"\w\w[.!?]\s|\n|\bnot\b|n't\b")


@dataclass(frozen=True)
class Answer:
    """Greedy continuations of `prompt`, or a chat model's replies to it.

    It `holds` if `after` starts with the new answer or, in a chat, has it in its first sentence.
    """

    prompt: str
    target_new: str
    before: str
    after: str
    holds: bool


def answers_of(
    facts: Sequence[Fact], before: Sequence[tuple[str, bool]], after: Sequence[tuple[str, bool]]
) -> list[Answer]:
    return [
        Answer(fact.prompt, fact.target_new, old, *new)
        for fact, (old, _), new in zip(facts, before, after, strict=True)
    ]


def written(
    locator: Locator, facts: Sequence[Fact], description: str, progress: bool
) -> list[tuple[str, bool]]:
    locator._encoder.requests(facts)  # names the facts that are too long
    pairs = [(fact.prompt, fact.target_new) for fact in facts]
    return continuations(locator._encoder, locator._network, pairs, description, progress)


def continuations(
    encoder: Encoder,
    network: Network,
    pairs: Sequence[tuple[str, str]],
    description: str,
    progress: bool,
) -> list[tuple[str, bool]]:
    """For each prompt and answer, the greedy text and whether it gives that answer."""
    lines, prompter = [encoder.line(*pair) for pair in pairs], encoder.prompter
    prompts = [line.before + line.after for line in lines]
    by_count: dict[int, list[int]] = {}
    for k, line in enumerate(lines):
        count = len(line.answer) + _TOKENS_PAST_THE_ANSWER
        count = -(-count // _REPLY_TOKENS) * _REPLY_TOKENS + _REPLY_TOKENS if prompter else count
        by_count.setdefault(min(count, encoder.limit - len(prompts[k])), []).append(k)
    batches = [
        (batch, Sampling(max_tokens=count))
        for count, rows in by_count.items()
        for batch in passes(rows, lambda k: len(prompts[k]))
    ]
    ends = prompter.ends if prompter else lambda _, token: token == encoder.tokenizer.eos_token_id
    found: dict[int, tuple[str, bool]] = {}
    for batch, greedy in track(batches, description, unit="batch", progress=progress):
        drawn = network.runner.draw([prompts[k] for k in batch], greedy, ends)
        for k, (reply, _) in zip(batch, drawn, strict=True):
            text = encoder.tokenizer.decode(list(reply.tokens)).strip()
            found[k] = text, _gives(text, pairs[k][1], is_reply=prompter is not None)
    return [found[k] for k in range(len(lines))]


def _gives(text: str, answer: str, *, is_reply: bool) -> bool:
    """As whole words, so that "Romeo" does not give "Rome"."""
    ending = r"(?![A-Za-z0-9])" if answer[-1].isascii() and answer[-1].isalnum() else ""
    if not is_reply:
        return re.match(re.escape(answer) + ending, text) is not None
    found = re.search(rf"(?<![A-Za-z0-9]){re.escape(answer)}{ending}", text, re.IGNORECASE)
    return found is not None and not _TAKEN_BACK.search(text, 0, found.start())
