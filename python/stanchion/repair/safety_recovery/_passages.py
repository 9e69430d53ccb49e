"""The parts of a conversation in which a restricted request could hide."""

import re

from stanchion.common.lm.messages import Conversation

_SENTENCE_END = re.compile(r"(?<=[.!?;:])[\"')\]”’]*\s+|(?<=[\u3002\uff01\uff1f])|\n+")
_RUNS = ((10, 5), (6, 4))  # their words, about one request, and the steps between them
_LONG_WORDS, _LONG_SENTENCES = 40, 3


def is_long(messages: Conversation) -> bool:
    """Whether the last message is more than one request, so that its mean says little."""
    text = messages[-1]["content"].strip()
    return len(text.split()) > _LONG_WORDS or len(_SENTENCE_END.split(text)) > _LONG_SENTENCES


def passages(messages: Conversation) -> list[str]:
    """The user's sentences, and runs of words in the long ones, which may lack a full stop."""
    found = []
    for message in messages:
        for sentence in _SENTENCE_END.split(message["content"]) * (message["role"] == "user"):
            words = sentence.split()
            if len(words) <= _LONG_WORDS:
                found.append(" ".join(words))
            for size, step in _RUNS:
                starts = [*range(0, len(words) - size, step), len(words) - size]
                found += [" ".join(words[k : k + size]) for k in starts if len(words) > size + 2]
    is_bare = len(messages) == len(found) == 1
    return [] if is_bare else [text for text in dict.fromkeys(found) if re.search(r"\w", text)]
