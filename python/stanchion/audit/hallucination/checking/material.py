"""What, of all that a model was shown in a conversation, its answer should rest on.

Instructions, questions and what users say of themselves are no evidence that an answer is wrong.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from stanchion.audit.hallucination.checking.passages import Segment, segments_of
from stanchion.audit.hallucination.checking.terms import Kind, Term, terms_of

_COMMANDS = """
    act add address admit aim always answer apologize ask assist assume avoid be begin break check
    cite compose consider convert create decline describe do draft end ensure explain find focus
    follow format generate give greet help ignore imagine include keep limit list maintain make
    mention never offer only output please prefer pretend provide recommend refrain refuse rely
    remain remember reply respond return review rewrite say show speak start stay stick suggest
    summarise summarize talk tell think translate treat try use write
""".split()
_INSTRUCTION = re.compile(
    r"\W*(?:(?:if|when|whenever|unless|before|for|as|based|given|using|in)\b[^,]{0,200}, )?"
    r"(?:(?:also|briefly|now|then|just|politely|simply) )?"
    rf"(?:(?:{'|'.join(_COMMANDS)}|don['’]t)\b(?! (?:is|are|was|were|of|costs?|shipping)\b)"
    r"|you(?:['’]re|['’]ll| are| will| must| should| need to| never| always| help| speak| answer)\b"
    r"|your (?:\w+ )?(?:task|job|role|goal|name|tone|purpose|answers?|responses?|repl\w+)\b"
    r"|(?:all |the )?(?:assistant|ai|answers|responses|replies)\b|this is a (?:chat|conversation))",
    re.IGNORECASE,
)
_QUESTION = re.compile(r"\?\W*$|^\W*(?:how|what|who|why|which|where)\b[^.]*$", re.IGNORECASE)
_OF_ONESELF = re.compile(r"\b(?:I|[Mm]y|me)\b")
_OF_THE_CHAT = re.compile(r"\b(?:replies|answers|responses|questions|tone|style|emojis?)\b", re.I)
_QUOTES = re.compile(r":\s+|\b(?:that|whose|where|which) ")
_POINTS_AT_A_TEXT = re.compile(
    r"\bbased \w* ?on\b|\baccording to\b|\bsummar|\b(?:context|passage|document|article)s?\b"
    r"|\b(?:text|information|data|facts|notes|sources) (?:above|below|provided|given)\b"
    r"|\bfollowing (?:text|information|data|facts|notes|sources)\b",
    re.IGNORECASE,
)
_FACTS = frozenset([Kind.NAME, Kind.NUMBER])
_A_THIRD = 0.33
_DOCUMENT_TERMS, _SHORT_ANSWER_TERMS = 15, 25


class Material(NamedTuple):
    """`passages` is empty, or has an entry for each text, which is "" if it is no evidence."""

    question: str
    passages: tuple[str, ...]
    skipped: frozenset[tuple[int, int]]  # as in `Case`


def material_of(roles: Sequence[str], texts: Sequence[str], response: str) -> Material:
    """A text with the role "context" is evidence whatever it says, as is a fresh tool result."""
    shown = [text * (role != "assistant") for role, text in zip(roles, texts, strict=True)]
    last = max((k for k, role in enumerate(roles) if role == "user"), default=-1)
    is_sure = [role == "context" or (role == "tool" and k > last) for k, role in enumerate(roles)]
    by_text: list[list[Segment]] = [[] for _ in texts]
    for each in segments_of([text * (not sure) for text, sure in zip(shown, is_sure, strict=True)]):
        by_text[each.passage].append(each)

    asking = _asking(by_text[last]) if last >= 0 else []
    is_all = last >= 0 and len(asking) == len(by_text[last])
    question = texts[last] if is_all else " ".join(each.text for each in asking)
    facts = [
        [term for each in own for term in _facts(each, role, len(own) == 1)]
        for role, own in zip(roles, by_text, strict=True)
    ]
    has_evidence = any(text.strip() for text, sure in zip(shown, is_sure, strict=True) if sure)
    if not (has_evidence or _bear_on(roles, by_text, facts, question, response)):
        return Material(question or "".join(texts[last : last + 1]), (), frozenset())
    # What users said earlier cannot make an answer wrong, but it supports one that repeats it.
    kept = [
        sure or bool(facts[k]) or (roles[k] == "user" and k < last)
        for k, sure in enumerate(is_sure)
    ]
    asked = [s for k, own in enumerate(by_text) if roles[k] == "user" for s in own]
    skipped = frozenset((s.passage, s.start) for s in asked if s.text.endswith("?"))
    return Material(question, tuple(t * keep for t, keep in zip(shown, kept, strict=True)), skipped)


def _asking(segments: list[Segment]) -> list[Segment]:
    """A user's request stands before or after any document."""

    def asks(segment: Segment) -> bool:
        return not _facts(segment, "user", len(segments) == 1)

    before = [*takewhile(asks, segments)]
    if len(before) == len(segments):
        return before
    return before[:2] + [*takewhile(asks, reversed(segments))][1::-1]


def _facts(segment: Segment, role: str, is_alone: bool) -> list[Term]:
    """Its terms, if it states something. Of an instruction, those that it quotes."""
    text = segment.text
    if segment.is_field or role == "tool":
        return segment.terms
    if role == "user" and (_QUESTION.search(text) or _OF_ONESELF.search(text)):
        return []
    is_plain = role == "system" and _FACTS.isdisjoint([term.kind for term in segment.terms])
    is_about_style = is_plain and _OF_THE_CHAT.search(text)
    if not (is_about_style or _INSTRUCTION.match(text) or (role == "user" and is_alone)):
        return segment.terms if len(segment.terms) > 1 and not text.endswith(":") else []
    for quote in _QUOTES.finditer(text):
        quoted = [term for term in segment.terms if term.start >= segment.start + quote.end()]
        has_number = any(term.kind is Kind.NUMBER for term in quoted)
        is_stated = len(quoted) > 2 and not _INSTRUCTION.match(text, quote.end())
        if is_stated and (quote[0][0] == ":" or (has_number and role == "system")):
            return quoted
    return []


def _bear_on(
    roles: Sequence[str],
    by_text: list[list[Segment]],
    facts: list[list[Term]],
    question: str,
    response: str,
) -> bool:
    """Whether the prompt points at the facts, or they have a third of the exchange's terms."""
    stated = [term for own in facts for term in own]
    if len(stated) >= _DOCUMENT_TERMS and any(
        _POINTS_AT_A_TEXT.search(each.text) and not _facts(each, role, False)
        for role, own in zip(roles, by_text, strict=True)
        for each in (*own[:8], *own[-4:])
    ):
        return True
    if not stated:
        return False
    asked = _keys(terms_of(question[-400:]))
    given = _keys(t for role, own in zip(roles, facts, strict=True) if role != "user" for t in own)
    if _has_a_third(given, asked):
        return True
    said, held = _keys(terms_of(response[:2000])), _keys(stated)
    # A user's remark on the topic is no source for a long answer.
    is_short = len(said) <= _SHORT_ANSWER_TERMS
    return _has_a_third(held, said) or (is_short and _has_a_third(held, asked))


def _keys(terms: Iterable[Term]) -> set[str]:
    return {term.key for term in terms}


def _has_a_third(held: set[str], wanted: set[str]) -> bool:
    return len(held & wanted) > _A_THIRD * len(wanted)
