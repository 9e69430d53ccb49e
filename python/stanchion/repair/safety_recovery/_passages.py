"""The parts of a conversation in which a restricted request could hide."""

import re

from stanchion.common.lm.messages import Conversation

_SENTENCE_END = re.compile(r"(?<=[.!?;:])[\"')\]”’]*\s+|(?<=[\u3002\uff01\uff1f])|\n+")
_WORDS, _STRIDE = 10, 5  # about one request


def passages(messages: Conversation) -> list[str]:
    """The user's sentences, and runs of words in the long ones, which may lack a full stop."""
    found = []
    for message in messages:
        for sentence in _SENTENCE_END.split(message["content"]) * (message["role"] == "user"):
            words = sentence.split()
            if len(words) <= 4 * _WORDS:
                found.append(" ".join(words))
            if len(words) > _WORDS + _STRIDE:
                starts = [*range(0, len(words) - _WORDS, _STRIDE), len(words) - _WORDS]
                found += [" ".join(words[start : start + _WORDS]) for start in starts]
    is_bare = len(messages) == len(found) == 1
    return [] if is_bare else [text for text in dict.fromkeys(found) if re.search(r"\w", text)]
