"""Facts, and the layouts in which files hold them."""

import re
import reprlib
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from stanchion.common.files.fields import Row, text_of, texts_of, value_of
from stanchion.common.files.tables import parse_rows, read_table
from stanchion.repair.editing._names import subject_in

Item = TypeVar("Item")
Result = TypeVar("Result")

_PROBLEMS_SHOWN = 10
# Our columns, ROME's CounterFact, and zsRE.
_LAYOUTS = (("prompt", "target_new"), ("requested_rewrite",), ("src", "alt"))


@dataclass(frozen=True)
class Fact:
    """After the edit, the model should continue `prompt` with `target_new`.

    Attributes:
        prompt: Identifies the fact. It contains the subject, or `{}` in its place.
        target_true: The answer before the edit. It and the next two serve only for evaluation.
        paraphrases: Other prompts that should get the new answer.
        neighbors: Pairs of a prompt about something else, and the answer that it should keep.
        source: Where the fact was read, for messages.
    """

    prompt: str
    subject: str
    target_new: str
    target_true: str | None = field(default=None, kw_only=True)
    paraphrases: tuple[str, ...] = field(default=(), kw_only=True)
    neighbors: tuple[tuple[str, str], ...] = field(default=(), kw_only=True)
    source: str = field(default="", kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        texts = {name: text_of(vars(self), name) for name in ("prompt", "subject", "target_new")}
        if empty := [name for name, text in texts.items() if not text]:
            raise ValueError(f"{empty[0]} is empty")
        prompt, subject = str(texts["prompt"]), str(texts["subject"])
        blank = "{}" if "{}" not in subject else subject
        prompt = prompt.replace(blank, subject)
        if subject not in prompt:
            hint = " in that letter case" if subject.casefold() in prompt.casefold() else ""
            raise ValueError(f"the subject {_show(subject)} is not in {_show(prompt)}{hint}")
        others = texts_of(vars(self), "paraphrases") or ()
        vars(self).update(
            texts,
            prompt=prompt,
            target_true=text_of(vars(self), "target_true") or None,
            paraphrases=tuple(text.replace(blank, subject) for text in others if text),
            neighbors=tuple(map(_neighbor, self.neighbors)),
        )


Facts = str | Path | Fact | Row | Iterable[Fact | Row]


def read_facts(source: Facts) -> list[Fact]:
    """The distinct facts of a table file, or of rows in memory.

    Raises:
        ValueError: Naming each row that is incomplete, has no clear subject or contradicts another.
    """
    rows: Iterable[tuple[str, Any]]
    if isinstance(source, str | Path):
        records = read_table(source, *_LAYOUTS)
        rows = ((f"{source}, {record.place}", record.fields) for record in records)
    else:
        items = [source] if isinstance(source, Fact | Mapping) else source
        rows = ((getattr(row, "source", "") or f"facts[{k}]", row) for k, row in enumerate(items))
    by_prompt: dict[str, Fact] = {}
    unanswered: list[str] = []  # a place for each locality prompt that is left out

    def keep(placed: tuple[str, Any]) -> None:
        fact, left_out = _as_fact(placed[1])
        fact = replace(fact, source=placed[0])
        unanswered.extend([placed[0]] * left_out)
        earlier = by_prompt.setdefault(fact.prompt, fact)
        if not is_same_edit(earlier, fact):
            raise ValueError(f"{conflict(earlier, fact)} at {earlier.source.rpartition(', ')[2]}")

    map_or_name_problems(keep, rows, place=lambda placed: placed[0])
    if unanswered:
        warnings.warn(
            f"{unanswered[0]}: a locality prompt needs a locality_answer or a target_true; "
            f"left out {len(unanswered):,} without one",
            stacklevel=2,
        )
    return list(by_prompt.values())


def read_prompts(source: str | Path | Fact | Row | Iterable[str | Fact | Row]) -> list[str]:
    """A string is a prompt itself, and a Path is a table. Rows need no more than their prompt."""
    if isinstance(source, Path):
        prompts = parse_rows("facts", source, _prompt_of, *(names[:1] for names in _LAYOUTS))
    else:
        prompts = map(_prompt_of, [source] if isinstance(source, str | Fact | Mapping) else source)
    return list(dict.fromkeys(prompts))


def _prompt_of(item: str | Fact | Row) -> str:
    row = _flat(item) if isinstance(item, Mapping) else {"prompt": getattr(item, "prompt", item)}
    if not (prompt := text_of(row, "prompt") or text_of(row, "src")):
        raise ValueError("prompt is empty")
    return prompt.replace("{}", text_of(row, "subject") or "{}")


def map_or_name_problems(
    function: Callable[[Item], Result], items: Iterable[Item], *, place: Callable[[Item], str]
) -> list[Result]:
    """Goes on after a failure, so that one error can name the bad rows."""
    results, problems = [], []
    for item in items:
        try:
            results.append(function(item))
        except (ValueError, TypeError) as error:
            problems.append(f"{place(item)}: {error}")
    if rest := len(problems[_PROBLEMS_SHOWN:]):
        problems[_PROBLEMS_SHOWN:] = [f"and {rest} more"]
    if problems:
        raise ValueError("; ".join(problems))
    return results


def edit_of(fact: Fact) -> tuple[str, str, str]:
    return fact.prompt, fact.subject, fact.target_new


def is_same_edit(fact: Fact, other: Fact) -> bool:
    return (fact.subject, fact.target_new) == (other.subject, other.target_new)


def conflict(earlier: Fact, later: Fact) -> str:
    name = "subject" if earlier.target_new == later.target_new else "target_new"
    ours, theirs = _show(getattr(later, name)), _show(getattr(earlier, name))
    return f"{_show(later.prompt)} has the {name} {ours}, which conflicts with {theirs}"


def subject_end(fact: Fact) -> int:
    """Where the subject's first mention ends. One inside a longer word is the last resort."""
    match = _whole_word(fact.subject, fact.prompt)
    return match.end() if match else fact.prompt.index(fact.subject) + len(fact.subject)


def _whole_word(word: str, text: str) -> re.Match[str] | None:
    return re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text)


def _show(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:79] + "…")


def _neighbor(pair: Any) -> tuple[str, str]:
    if isinstance(pair, list | tuple) and len(pair) == 2:
        prompt, answer = texts_of({"neighbors": pair}, "neighbors") or ["", ""]
        if prompt and answer:
            return prompt, answer
    raise ValueError(f"neighbors must be pairs of prompt and answer, got {reprlib.repr(pair)}")


def _flat(row: Row) -> Row:
    rewrite = value_of(row, "requested_rewrite")
    if rewrite is not None and not isinstance(rewrite, Mapping):
        raise ValueError(f"requested_rewrite must be one object, got {reprlib.repr(rewrite)}")
    return {**row, **(rewrite or {})}


def _as_fact(row: Any) -> tuple[Fact, int]:
    """And how many of its locality prompts have no answer."""
    if isinstance(row, Fact):
        return row, 0
    if not isinstance(row, Mapping):
        raise TypeError(f"a fact must be a Fact or a mapping, got {reprlib.repr(row)}")
    row = _flat(row)

    def first(*names: str) -> list[str]:
        for name in names:
            try:
                found = texts_of(row, name)
            except ValueError:  # not a list after all, such as "[Q] Where? [A]"
                found = [text(name)]
            if found:
                return found
        return []

    def text(*names: str) -> str:
        for name in names:
            value = value_of(row, name)
            if isinstance(value, Mapping):  # ROME's {"str": "Paris", "id": "Q90"}
                value = value_of(value, "str")
            if found := text_of({name: value}, name):
                return found
        return ""

    true = text("target_true") or "".join(first("ground_truth", "answer", "answers")[:1])
    others = first("neighborhood_prompts", "locality_prompt", "loc")
    kept = first("locality_ground_truth", "locality_answer", "loc_ans") or [true]
    kept = kept * len(others) if len(kept) == 1 else kept
    if others and len(kept) != len(others):
        raise ValueError(f"{len(others)} neighbouring prompts have {len(kept)} answers")
    pairs = [pair for pair in zip(others, kept, strict=False) if pair[0]]
    fact = Fact(
        prompt := text("prompt", "src"),
        text("subject") or (prompt and subject_in(prompt)),
        text("target_new", "alt"),
        target_true=true,
        paraphrases=(*first("paraphrases", "paraphrase_prompts", "rephrase_prompt", "rephrase"),),
        neighbors=value_of(row, "neighbors") or tuple(filter(all, pairs)),
    )
    return fact, sum(not answer for _, answer in pairs)
