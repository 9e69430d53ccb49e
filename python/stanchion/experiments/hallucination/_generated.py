"""Generated rows: right answers with a number, a name or a negation changed by rule."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stanchion.audit.hallucination.checking.grounding import without_citations
from stanchion.audit.hallucination.checking.index import Index, covering
from stanchion.audit.hallucination.checking.kinds import states_no_fact
from stanchion.audit.hallucination.checking.measuring import Case
from stanchion.audit.hallucination.checking.passages import segments_of
from stanchion.audit.hallucination.checking.terms import Kind, Sentence, Span, sentences_of
from stanchion.common.files.fields import Row
from stanchion.experiments.hallucination._examples import Example

CHANGES = ("number", "name", "negation")
_WHOLE_ANSWERS, _EXCERPTS_PER_SOURCE = 330, 3
_NEGATED = re.compile(r"(?<=\w) (?:not(?! only)|never)\b|(?<=can)not\b|(?<!wo)(?<!ca)n['’]t\b")
_AUXILIARY = re.compile(r"(?<=\w )(?:is|are|was|were|can|will|should|must|ha(?:s|ve|d)(?= been))\b")
_VERB = re.compile(r"(?<=\w )(?:offer|provide|serve|include|require|contain|allow|help|take)s\b")
_NAME = re.compile(r"[A-Z][a-z]+(?: [A-Z][a-z]+)*")

Edit = tuple[int, int, str]  # in a sentence


def changed_answers(examples: Sequence[Example], seed: int) -> Iterator[Example]:
    """Whole answers that people found clean, each with one change."""
    rng = random.Random(seed)
    clean = [each for each in examples if not each.wrong]
    chosen = sorted(rng.sample(range(len(clean)), min(_WHOLE_ANSWERS, len(clean))))
    for number, example in enumerate(clean[k] for k in chosen):
        case, change = example.case, CHANGES[number % len(CHANGES)]
        index, sentences = Index(segments_of(case.passages)), _claims(case)
        for sentence in rng.sample(sentences, len(sentences)):
            if edit := _edit(change, sentence, index, case.passages[0], rng):
                text, span = _applied(case.response, edit, sentence.start)
                changed = replace(case, response=text)
                yield Example(f"whole, {change}", example.source, changed, True, (span,))
                break


def excerpts(examples: Sequence[Example], seed: int) -> Iterator[Example]:
    """A clean sentence with the few sentences that it rests on: as the model reworded them, copied,
    and changed. Half of the changes are made to the copy, where overlap of words is no help."""
    rng, by_source = random.Random(seed), dict[str, list[Example]]()
    for example in examples:
        if not example.wrong and example.task != "data2txt":
            by_source.setdefault(example.source, []).append(example)
    for source, clean in by_source.items():
        case = clean[0].case
        index = Index(segments_of(case.passages))
        found = [pair for each in clean for s in _claims(each.case) if (pair := _basis(s, index))]
        for reworded, basis in rng.sample(found, min(_EXCERPTS_PER_SOURCE, len(found))):
            first = max(basis - rng.randint(0, 1), 0)
            context = " ".join(s.text for s in index.segments[first : basis + rng.randint(1, 3)])
            texts = {"reworded": reworded.text, "copied": index.segments[basis].text}
            for name, text in texts.items():
                yield Example(
                    f"excerpt, {name}", source, Case(case.question, text, (context,)), False
                )
            for change in CHANGES:
                sentence = sentences_of(text := rng.choice([*texts.values()]))[0]
                others = rng.choice([context, case.passages[0]])
                if edit := _edit(change, sentence, Index(segments_of([context])), others, rng):
                    text, span = _applied(text, edit, sentence.start)
                    changed = Case(case.question, text, (context,))
                    yield Example(f"excerpt, {change}", source, changed, True, (span,))


def other_contexts(copies: Sequence[Example], seed: int) -> Iterator[Example]:
    """From `excerpts`: the context negated, alone and with its answer; and a stranger's answer."""
    rng = random.Random(seed)
    right = [each for each in copies if not each.wrong]
    for reworded, copied in rng.sample(
        [*zip(right[::2], right[1::2], strict=True)], len(right) // 4
    ):
        case, basis = rng.choice([reworded, copied]).case, copied.case.response
        own, theirs = sentences_of(case.response)[0], sentences_of(basis)[0]
        edits = [_edit("negation", each, Index([]), "", rng) for each in (own, theirs)]
        if edits[0] and edits[1] and edits[0][2] and edits[1][2]:
            context = case.passages[0].replace(basis, _applied(basis, edits[1], theirs.start)[0])
            text, (start, end) = _applied(case.response, edits[0], own.start)
            span = (start, end - len(text) + len(case.response))
            negated = replace(case, passages=(context,))
            yield Example("negated context, negation", copied.source, negated, True, (span,))
            yield Example(
                "negated context, copied", copied.source, replace(negated, response=text), False
            )
        if (stranger := rng.choice(right)).source != copied.source and rng.random() < 0.5:
            added = replace(case, response=stranger.case.response)
            yield Example("excerpt, added", copied.source, added, True, ((0, len(added.response)),))


def records(examples: Sequence[Example], seed: int) -> Iterator[Example]:
    """Statements on a few fields of the businesses' records, and on lists of businesses."""
    rng = random.Random(seed)
    found = {e.source: json.loads(e.case.passages[0]) for e in examples if e.task == "data2txt"}
    for source, record in found.items():
        groups = [each for each in record["attributes"].values() if isinstance(each, dict)]
        keys = [key for group in [record["attributes"], *groups] for key in group]
        fields = dict(zip(rng.sample(keys, 3), rng.sample([True, False, None], 3), strict=True))
        context = json.dumps({name: record[name] for name in ("name", "city")} | fields)
        for key, value in fields.items():
            words = re.sub("(?<=[a-z])(?=[A-Z])", " ", key).lower().removeprefix("restaurants ")
            is_denied = rng.random() < 0.4
            verb = rng.choice(["has no", "does not offer"] if is_denied else ["has", "offers"])
            text = f"{rng.choice([record['name'], 'It'])} {verb} {words}."
            yield _statement(source, text, words, context, value is None or value == is_denied)
        places = [record, *rng.sample([each for each in found.values() if each is not record], 2)]
        key, text = rng.choice([("price", "{} costs {}."), ("seats", "{} has {} seats.")])
        listed = [
            {"name": p["name"], key: n}
            for p, n in zip(places, rng.sample(range(2, 99), 3), strict=True)
        ]
        context = json.dumps(rng.sample(listed, 3))
        for each in listed[:2]:
            said = text.format(record["name"], each[key])
            yield _statement(source, said, str(each[key]), context, each is not listed[0])


def _statement(source: str, text: str, words: str, context: str, is_wrong: bool) -> Example:
    case, start = Case("Describe it.", text, (context,)), text.rindex(words)
    task = "record, changed" if is_wrong else "record, copied"
    return Example(task, source, case, is_wrong, ((start, start + len(words)),) * is_wrong)


def terse_answers(rows: Sequence[Row], seed: int) -> Iterator[Example]:
    """From questions on passages: the accepted answer, and that answer with a change."""
    rng = random.Random(seed)
    for row in rows:
        case = Case(row["question"], row["answers"][0], (row["context"],))
        source, index = str(row.get("title", row["context"])), Index(segments_of(case.passages))
        yield Example("terse, copied", source, case, False)
        for sentence in sentences_of(case.response)[:1]:
            for change in CHANGES[:2]:
                others = rng.choice([row, rng.choice(rows)])["context"]
                if edit := _edit(change, sentence, index, others, rng):
                    text, span = _applied(case.response, edit, sentence.start)
                    if not any(text in answer for answer in row["answers"]):
                        changed = replace(case, response=text)
                        yield Example(f"terse, {change}", source, changed, True, (span,))


def changes_a_claim(example: Example) -> bool:
    """A changed number of a step, a list or a citation makes no answer wrong."""
    if not (example.is_generated and example.spans):
        return True
    terms = [t for s in sentences_of(example.case.response) for t in without_citations(s).terms]
    return any(start < t.end and t.start < end for t in terms for start, end in example.spans)


def _claims(case: Case) -> list[Sentence]:
    sentences = sentences_of(case.response)
    return [
        s
        for s in sentences
        if len(s.terms) > 3
        and not states_no_fact(s, "")
        and not re.search("(?i)passage|:$", s.text)
    ]


def _basis(sentence: Sentence, index: Index) -> tuple[Sentence, int] | None:
    """The one segment that has nearly all that the context has of the sentence."""
    holds = index.holds(sentence.terms)
    for best in covering(holds, 1):
        rest = [t for t, row in zip(sentence.terms, holds, strict=True) if not row[best]]
        is_whole = holds.any(1).sum() - holds[:, best].sum() <= 1 and holds[:, best].mean() > 0.4
        has_other_facts = any(term.kind in (Kind.NAME, Kind.NUMBER) for term in rest)
        if is_whole and not has_other_facts and sentence.text != index.segments[best].text:
            return sentence, best
    return None


def _edit(
    change: str, sentence: Sentence, index: Index, others: str, rng: random.Random
) -> Edit | None:
    """A new name or number is one of the text `others`, where it has one."""
    text = sentence.text
    if change == "negation":
        if found := _NEGATED.search(text):
            return *found.span(), ""
        if any(term.kind is Kind.NEGATION for term in sentence.terms):
            return None
        if found := _VERB.search(text):
            return *found.span(), f"does not {found[0][:-1]}"
        found = _AUXILIARY.search(text)
        return found and (*found.span(), f"{found[0]} not".replace("can not", "cannot"))
    kind, pattern = (Kind.NUMBER, re.compile(r"\d+")) if change == "number" else (Kind.NAME, _NAME)
    spans = _matches(
        pattern, kind, [sentence._replace(terms=[*filter(index.places, sentence.terms)])]
    )
    if not spans:
        return None
    (start, end), old = rng.choice(spans)
    news = [
        new
        for _, new in _matches(pattern, kind, sentences_of(others))
        if not any(word in text for word in new.split())
        and (kind is Kind.NAME or abs(len(new) - len(old)) <= (len(old) < 4))
    ]
    if kind is Kind.NUMBER and (not news or rng.random() < 0.5):
        news = [str(int(old) + rng.randint(1, 9))]
    return (start, end, rng.choice(news)) if news else None


def _matches(
    pattern: re.Pattern[str], kind: Kind, sentences: list[Sentence]
) -> list[tuple[Span, str]]:
    return [
        (found.span(), found[0])
        for sentence in sentences
        for found in pattern.finditer(sentence.text)
        if any(
            term.kind is kind and found.start() <= term.start - sentence.start < found.end()
            for term in sentence.terms
        )
    ]


def _applied(text: str, edit: Edit, offset: int) -> tuple[str, Span]:
    """The span of a negation, added or removed, takes in the word after it."""
    start, end, new = edit[0] + offset, edit[1] + offset, edit[2]
    text, end = text[:start] + new + text[end:], start + len(new)
    if not new or "not" in new.split() or new == "cannot":
        following = re.compile(r"(?:\W*(?:been|be|an?|the|to)\b)*\W*\w+").match(text, end)
        end = following.end() if following else end
    return text, (start, end)
