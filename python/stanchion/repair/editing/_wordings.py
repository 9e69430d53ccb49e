"""The ways in which each fact is put to the model. A ledger stores its own."""

import random
from typing import NamedTuple

from stanchion.repair.editing._facts import Fact, subject_end

PREFIX = "The report was published early the following year. "


class Wording(NamedTuple):
    """With a seed to `drop` by, some words are left out, which stands in for a rephrasing."""

    prefix: str = ""
    suffix: str = ""
    system: str | None = None
    drop: int = 0

    def of(self, fact: Fact) -> tuple[str, int]:
        """The prompt, and where its subject ends."""
        end = subject_end(fact)
        before, after = fact.prompt[: end - len(fact.subject)], fact.prompt[end:]
        if self.drop:
            rng = random.Random(f"{self.drop} {fact.prompt}")
            before, after = (_thinned(text, rng) for text in (before, after))
        head = self.prefix + before + fact.subject
        return head + after + self.suffix, len(head)


class Style(NamedTuple):
    """The first wording is the fact's own."""

    is_chat: bool
    wordings: tuple[Wording, ...]


PLAIN = Style(False, (Wording(), Wording(PREFIX)))
CHAT = Style(
    True,
    (
        Wording(),
        Wording("Can you tell me: ", drop=1),
        Wording(system="You are a helpful assistant."),
        Wording(drop=2),
        Wording("I was wondering about something. ", " Please tell me."),
        Wording("Question: ", drop=3),
        Wording(suffix=" Do you know?", drop=4),
    ),
)


def _thinned(text: str, rng: random.Random) -> str:
    """Without a third of its words, but for those that touch the subject or end the prompt."""
    words = text.split(" ")
    return " ".join(
        w for k, w in enumerate(words) if k in (0, len(words) - 1) or rng.random() > 1 / 3
    )
