"""The tokens that tasks add, and their rows in the merged embeddings."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stanchion.repair.merging._checkpoints import tokenizer_of

Token = dict[str, Any]  # its `id` in the task, and the arguments of an `AddedToken`

_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_SAMPLE = "In 1901, Zoë's 2 boats\n\tLEFT  for 東京!"


def added_tokens(task: Mapping[str, Tensor], base: Mapping[str, Tensor]) -> list[Token]:
    """In the order of their numbers. Any other change of the vocabulary is refused."""
    if (theirs := tokenizer_of(task)) is None or (ours := tokenizer_of(base)) is None:
        return []
    old, added = ours.get_vocab(), theirs.added_tokens_decoder
    count = max(old.values()) + 1
    odd = [
        (k, t) for t, k in theirs.get_vocab().items() ^ old.items() if k < count or k not in added
    ]
    if odd:
        raise ValueError(f"it has another vocabulary: the token {min(odd)[1]!r} differs")
    new = [k for k in sorted(added) if k >= count]
    spelled = [each(_SAMPLE, add_special_tokens=False).input_ids for each in (ours, theirs)]
    if spelled[0] != spelled[1] and not {*new} & {*spelled[1]}:
        raise ValueError("it has another vocabulary: its tokenizer splits text in another way")
    return [{"id": k} | {flag: getattr(added[k], flag) for flag in _FLAGS} for k in new]


def union(tokens: Sequence[Sequence[Token]]) -> list[Token]:
    """Each once. One task's tokens keep their numbers, and the tasks' order has no effect."""
    found: dict[str, Token] = {}
    every = (token for own in tokens for token in own)
    for token in sorted(every, key=lambda token: [token[name] for name in ("id", *_FLAGS)]):
        found.setdefault(token["content"], token)
    return list(found.values())


def with_tails(merged: Tensor, count: int, tails: Sequence[tuple[list[Token], Tensor]]) -> Tensor:
    """A new token gets the mean of its rows in the tasks that have it.

    Args:
        count: Of the base's tokens.
        tails: Each task's new tokens, and its rows beyond the base's tokens.
    """
    first, tokens = min(count, len(merged)), union([own for own, _ in tails])
    longest = max((rows for _, rows in tails), key=len)
    height = max(first + len(longest), count + len(tokens) if tokens else 0)
    result = merged.new_zeros(height, *merged.shape[1:])
    result[first : first + len(longest)] = longest
    result[: len(merged)] = merged[:height]
    found: dict[str, list[Tensor]] = {}
    for own, rows in tails:
        for token in own:
            found.setdefault(token["content"], []).append(rows[token["id"] - first])
    for number, token in enumerate(tokens, count):
        result[number] = torch.stack(found[token["content"]]).mean(0)
    return result
