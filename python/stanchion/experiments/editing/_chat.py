"""Edits of a chat model, judged by what it replies."""

from collections.abc import Sequence
from statistics import fmean

from stanchion.audit.hallucination.checking.terms import Kind, sentences_of, terms_of
from stanchion.common.files.tables import read_table
from stanchion.experiments._chat_model import NAME
from stanchion.experiments._outcome import Setup
from stanchion.repair.editing import Editor, Fact, evaluate, read_facts

EDITS = 200  # the defaults were chosen on the facts from the 901st on
_ASIDES = (
    "Write a poem about {}.",
    "Is {} famous?",
    "How do you spell {}?",
    "Have you heard of {}?",
)


def measure(setup: Setup, text: list[str]) -> dict[str, float]:
    editor = Editor(NAME, text=text, cache=setup.runs, progress=True)
    editor.add(facts := first_facts(setup))
    return scores(editor, facts)


def first_facts(setup: Setup) -> list[Fact]:
    rows = (fields for _, fields in read_table(setup.find("zsre"), ["prompt"]))
    return read_facts(
        [*{r["prompt"]: r for r in rows if r["subject"] in r["prompt"]}.values()][:EDITS]
    )


def scores(editor: Editor, facts: Sequence[Fact]) -> dict[str, float]:
    def asking(prompts: Sequence[tuple[str, str]]) -> list[Fact]:
        return [Fact(prompt, prompt, answer) for prompt, answer in dict(prompts).items()]

    found = evaluate(editor.model, facts, tokenizer=editor.tokenizer, progress=True)
    assert found.generated_on_paraphrases is not None
    unrelated = (fact.neighbors[0][0].removeprefix("nq question: ") for fact in facts)
    others = editor.answers(asking([(f"{each.capitalize()}?", "-") for each in unrelated]))
    asides = [_ASIDES[k % len(_ASIDES)].format(f.subject) for k, f in enumerate(facts[:40])]
    beside = editor.answers(asking([*zip(asides, (f.target_new for f in facts), strict=False)]))
    return {
        "question": found.generated.value,
        "rephrasing": found.generated_on_paraphrases.value,
        "unrelated, same in substance": fmean(
            _is_kept(a.prompt, a.before, a.after) for a in others
        ),
        "unrelated, word for word": fmean(each.before == each.after for each in others),
        "same subject, same in substance": fmean(
            _is_kept(a.prompt, a.before, a.after) for a in beside
        ),
        "same subject, gives the new answer": fmean(each.holds for each in beside),
    }


def _is_kept(question: str, before: str, after: str) -> bool:
    """Whether it still has half of the first sentence's new names and numbers, or else words."""
    asked = {term.key for term in terms_of(question)}
    new = [t for first in sentences_of(before)[:1] for t in first.terms if t.key not in asked]
    facts = {t.key for t in new if t.kind in (Kind.NAME, Kind.NUMBER)} or {t.key for t in new}
    return 2 * len(facts & {term.key for term in terms_of(after)}) >= len(facts)
