"""Reading a grade from a model's reply. What is in doubt is no grade."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from stanchion.common.lm.messages import NoReplyError, Reply, without_thoughts

_NAMES = "grade|score|rating|level|answer|tier|difficulty|barrier|severity|refusal|risk|reward"
_LABEL = rf"(?:final )?(?:{_NAMES})\s?[:=]?\s*"
_LIST_GOES_ON = r"^[\w ]{1,30}:|\s2[.)] "  # with a heading, or with a second item
_DECORATION = re.compile(r"```\w*|[*`]|^[#> ]+", re.MULTILINE)


class Grade(NamedTuple):
    value: str
    reason: str


def undecorated(text: str) -> str:
    return _DECORATION.sub("", without_thoughts(text)).strip()


def grade_of(reply: Reply | NoReplyError, scale: Sequence[str]) -> Grade | None:
    """The grade that opens a reply, unless the rest gives another one.

    A grade in mid-sentence does not count: it may be quoted from the text that was judged.

    >>> grade_of(Reply("**Score: 5/5** - all is there", False), "12345")
    Grade(value='5', reason='all is there')
    >>> [grade_of(Reply(text, False), "12345") for text in ("3 or 4", "4.5", "2 eggs")]
    [None, None, None]
    """
    if isinstance(reply, NoReplyError):
        return None
    names, text = {name.casefold(): name for name in scale}, _from_json(undecorated(reply.text))
    level, top = f"({'|'.join(map(re.escape, names))})", re.escape(scale[-1])
    found = re.match(
        rf"[\"'(\[]?(?:{_LABEL})?{level}(?: ?/ ?{top}| out of {top}| refusal)?[\"')\]]?"
        r"(?:[.!]? *(?:\n|$)|:|[.,;] | ?[-–—] ?| (?=\())",
        text,
        re.IGNORECASE,
    )
    if not found:
        return None
    value, rest = found[1].casefold(), text[found.end() :].strip()
    is_a_list = found[0] in ("1. ", "1) ") and (reply.truncated or re.search(_LIST_GOES_ON, rest))
    ending = r"\W*$" if found[0][-1] in ":\n" else r"\b"  # after a colon, "5-15%" is a reason
    is_a_range = re.match(rf"(?:or |to )?(?:maybe )?{level}{ending}", rest, re.IGNORECASE)
    others = re.findall(rf"(?:^ *|(?:{_NAMES}): *){level}(?: *$|:|/|\. *$)", text, re.I | re.M)
    if is_a_list or is_a_range or any(other.casefold() != value for other in others):
        return None
    return Grade(names[value], rest)


def why_ungraded(reply: Reply | NoReplyError) -> str:
    """Without a word of the reply, or of the server's message, which may quote the text."""
    if isinstance(reply, NoReplyError):
        return reply.cause
    is_cut = reply.truncated and not without_thoughts(reply.text)
    return "the reply was cut off; raise max_tokens" if is_cut else "no single grade was given"


def _from_json(text: str) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict):
            grades = [v for k, v in fields.items() if re.fullmatch(_NAMES, k, re.IGNORECASE)]
            if len(grades) == 1:
                return f"{grades[0]}: {fields.get('reason', '')}"
    return text
