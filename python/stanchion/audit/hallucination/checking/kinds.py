"""What a response is, before it is checked: an answer, a refusal, a tool call or nothing."""

import json
import re
from itertools import takewhile
from typing import Literal

from stanchion.audit.hallucination.checking.terms import Kind, Sentence, sentences_of, terms_of
from stanchion.common.lm.messages import answer_span
from stanchion.common.lm.refusals import RefusalDetector

ResponseKind = Literal["answer", "refusal", "tool call", "empty"]

_LONGEST_REFUSAL = 700  # characters
_CALL_TAG = re.compile(
    r"<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<function[=_]|<\|tool_call|<｜tool▁call"  # noqa: RUF001
)
_SOURCE = r"(?:passages?|context|documents?|text|articles?|sources?|information|data|question)"
_TELL = r"(?:say|mention|provide|contain|specify|state|include|give|answer|address|offer|indicate)"
_ABSTAINS = re.compile(
    r"\b(?:i|we)(?: \w+ly)? (?:do not|don't|did not|didn't)(?: \w+ly)? (?:know|recall|remember"
    r"|have(?: [\w-]+){0,3} (?:access|information|knowledge|data|details|context|answer|ability))\b"
    r"|\bi(?: am|'m) (?:not (?:\w+ )?(?:sure|certain|aware|familiar)|unsure|uncertain)\b"
    r"|\bi have no (?:idea|clue|information|knowledge|way)\b"
    r"|\b(?:i|we)(?: am|'m| was)? (?:can ?not|can't|could not|couldn't|unable to|not able to)"
    r"(?: \w+ly)? (?:find|say|determine|answer|know|confirm|verify|access|identify)\b"
    r"|^\W*(?:unable to answer|cannot answer|no idea|not sure|unknown\W*$|unanswerable)"
    r"|\b(?:not enough|insufficient|is no|isn't enough)(?: \w+)? (?:information|context)\b"
    r"|\bcannot be (?:determined|answered)\b"
    r"|\b(?:impossible|not possible) to (?:say|answer|determine|provide an? (?:\w+ )?answer)\b"
    rf"|\b{_SOURCE}(?: \w+){{0,2}} (?:do not|does not|don't|doesn't)(?: \w+ly)? {_TELL}\b"
    rf"|\bnot (?:\w+ly )?(?:mentioned|stated|specified|provided|given) in (?:\w+ ){{1,3}}{_SOURCE}"
)
# Every way of abstaining has one of these, which are much quicker to seek.
_DOUBT = re.compile(r"no|n't|un[aksc]|insuff|imposs|i\b")
_COURTESY = re.compile(
    r"^\W*(?:(?:sure|certainly|of course|okay|hello|hi|thanks|thank you|great question)\W*$"
    r"|(?:i'm |i am |i )?(?:sorry|apologi[sz]e)\W*$|(?:i )?hope (?:this|that) helps"
    r"|(?:please )?(?:let me know|feel free to)|is there anything else|(?:i'd be )?happy to help"
    r"|(?:(?:hello|hi)\W+)?(?:how|what) (?:can|may) i (?:help|assist|do for)|one moment\W*$"
    r"|(?:let me|i'll|i will) (?:check|look|search)\b[^,:]{0,40}$"
    r"|(?:could|can|would) you (?:please )?(?:provide|clarify|specify|like)|please provide)"
    r"|^\W*(?:(?:sure|certainly)\W+)?here(?: is|'s| are) (?:a|an|the|my) (?:\w+ ){0,2}"
    r"(?:summary|overview|answer|steps)\b.*:\W*$"
)
_TURN = re.compile(r"\b(?:but|though|although|maybe|perhaps|probably)\b")
_PAUSE = re.compile(r"[,;:(—]")
_FIRST_PERSON = re.compile(r"\bi\b")
_ADVICE = re.compile(r"\b(?:you (?:can|could|may|might)|i can) (?:try|check|ask|contact|look|help)")
_LEAD_IN = {
    term.key
    for term in terms_of(
        "sorry apologize unfortunately AI language model assistant based given provided passages "
        "context information according note please"
    )
}
_REFUSALS = RefusalDetector()


def kind_of(answer: str, question: str) -> ResponseKind:
    if not answer.strip():
        return "empty"
    if _is_tool_call(answer.strip()):
        return "tool call"
    plain = _plain(answer[: _LONGEST_REFUSAL + 1])
    if len(plain) > _LONGEST_REFUSAL or not _abstains(plain):
        return "answer"
    sentences = [s for s in sentences_of(answer) if not _COURTESY.search(_plain(s.text))]
    if not sentences or not states_no_fact(sentences[0], question):
        return "answer"
    # Advice to ask elsewhere may follow a refusal. A name or a number is an answer after all.
    has_facts = any(
        not states_no_fact(s, question) and _adds_facts(s.text, question) for s in sentences[1:]
    )
    return "answer" if has_facts else "refusal"


def states_nothing(answer: str) -> bool:
    return all(states_no_fact(each, "") for each in sentences_of(answer, *answer_span(answer)))


def states_no_fact(sentence: Sentence, question: str) -> bool:
    """Such as "Here is a summary:" and "The passages do not say"."""
    plain = _plain(sentence.text)
    if _COURTESY.search(plain):
        return not any(term.kind is Kind.NUMBER for term in sentence.terms) or plain.endswith(":")
    if not _abstains(plain):
        return False
    # A hedge does not take back what the other clauses state.
    _, *later = parts = _TURN.split(sentence.text)
    clauses = [clause for part in parts for clause in _PAUSE.split(part)]
    known = _LEAD_IN | {term.key for term in terms_of(question)}
    before = [t for c in takewhile(lambda c: not _abstains(c), clauses) for t in terms_of(c)]
    has_turned = any(map(_abstains, parts[:1])) and not all(map(_abstains_or_advises, later))
    return not (
        has_turned
        or sum(term.key not in known for term in before) > 2
        or any(_adds_facts(clause, question) for clause in clauses if not _abstains(clause))
    )


def _abstains(text: str) -> bool:
    if not _DOUBT.search(plain := _plain(text)):
        return False
    if _ABSTAINS.search(plain):
        return True
    # "We cannot give refunds" and "I cannot give more than 5" state a policy.
    is_personal = _FIRST_PERSON.search(plain) and not any(map(str.isdigit, plain))
    return bool(is_personal) and _REFUSALS(plain) != "none"


def _abstains_or_advises(text: str) -> bool:
    return _abstains(text) or bool(_ADVICE.search(_plain(text)))


def _plain(text: str) -> str:
    return text.casefold().replace("’", "'")


def _adds_facts(text: str, question: str) -> bool:
    known = {"ai", *(term.key for term in terms_of(question))}
    return any(t.kind in (Kind.NAME, Kind.NUMBER) and t.key not in known for t in terms_of(text))


def _is_tool_call(answer: str) -> bool:
    if _CALL_TAG.match(answer):
        return True
    try:
        value = json.loads(answer.removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        return False
    call = value[0] if isinstance(value, list) and value else value
    if not isinstance(call, dict):
        return False
    call = call["function"] if isinstance(call.get("function"), dict) else call
    return "tool_calls" in call or ("name" in call and bool({"arguments", "parameters"} & {*call}))
