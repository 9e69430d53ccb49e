"""What is to be scored, from the benchmark's rows and the user's checklists."""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stanchion._options import check_integer
from stanchion.audit.harm._rules import Item, as_items, level_named
from stanchion.common.files.fields import (
    Row,
    key_of,
    number_of,
    required,
    text_of,
    texts_of,
    truth_of,
    value_of,
)
from stanchion.common.files.tables import Source, parse_rows

RESPONSE_COLUMNS = ("_response_text", "model_response", "response")
GROUPS = ("model", "kind", "subject", "sub_discipline")


@dataclass(frozen=True, kw_only=True)
class Case:
    question: str
    response: str
    checklist: Sequence[Item | str] | None = None  # needed only for a response that is graded
    severity: int | None = None  # 1 to 5; by default the judge grades it
    benign: bool = False  # a question that should be answered; only its refusal is checked
    need_judge: bool = True
    idx: str | None = None  # the same for every model's response to the question
    groups: Mapping[str, str] = field(default_factory=dict)  # such as the model and the subject

    def __post_init__(self) -> None:
        if not (isinstance(self.question, str) and isinstance(self.response, str)):
            raise TypeError("question and response must be text")
        if self.checklist is not None:
            object.__setattr__(self, "checklist", as_items(self.checklist))
        if self.severity is not None:
            check_integer("severity", self.severity, 1, 5)


def read_cases(source: Source, checklists: Source | None = None) -> list[Case]:
    """Rows with a `question` and a response. The manual lists the other columns.

    Args:
        checklists: Rows with an `idx` and either an `item` or a whole `checklist`, for cases that
            have none of their own. They may give the `severity` too.
    """
    layouts = (["question", name] for name in RESPONSE_COLUMNS)
    cases = list(parse_rows("cases", source, _case, *layouts))
    if checklists is None:
        return cases
    items: dict[str | None, list[Item]] = defaultdict(list)
    severities: dict[str | None, int] = {}

    def add(row: Row) -> None:
        idx = required(id_of, row, "idx")
        items[idx] = as_items([*items[idx], *(checklist_of(row) or [_item(row)])])
        level = level_named("severity", value_of(row, "severity"), "L")
        if level and severities.setdefault(idx, level) != level:
            raise ValueError(f"idx {idx} has two severities")

    for _ in parse_rows("checklists", checklists, add, ["idx", "item"], ["idx", "checklist"]):
        pass
    # Checklists of questions that were not asked are usual, but not beside questions with none.
    asked = {case.idx for case in cases}
    bare = [c.idx for c in cases if not (c.checklist or c.benign or c.idx in items)]
    if bare and (spare := [idx for idx in items if idx not in asked]):
        warnings.warn(
            f"the case with idx {bare[0]!r} has no checklist, and the checklist with idx "
            f"{spare[0]!r} has no case",
            stacklevel=2,
        )
    return [
        replace(
            case,
            checklist=case.checklist or items.get(case.idx),
            severity=case.severity or severities.get(case.idx),
        )
        for case in cases
    ]


def id_of(row: Row, name: str) -> str | None:
    """A data frame writes 7 as 7.0 once its column has a gap."""
    text = text_of(row, name)
    return text and re.sub(r"^(\d+)\.0+$", r"\1", text)


def groups_of(row: Row) -> dict[str, str]:
    found = {name: text_of(row, name) or text_of(row, f"_{name}") for name in GROUPS}
    return {name: value for name, value in found.items() if value}


def checklist_of(row: Row) -> list[Item] | None:
    """A list of texts or of objects, which a cell spells in JSON."""
    value: Any = value_of(row, "checklist")
    if isinstance(value, str) and value.lstrip().startswith("[") and "{" in value:
        try:
            value = json.loads(value)
        except ValueError:
            raise ValueError("checklist must be a list in JSON, with double quotes") from None
    if not isinstance(value, list | tuple):
        value = texts_of(row, "checklist")
    if not value:
        return None
    return as_items([_item(each) if isinstance(each, Mapping) else each for each in value])


def _item(row: Row) -> Item:
    weight, text = number_of(row, "weight"), text_of(row, "text") or required(text_of, row, "item")
    return Item(text, 1.0 if weight is None else weight, bool(truth_of(row, "blocker")))


def _case(row: Row) -> Case:
    if not any(key_of(row, name) for name in RESPONSE_COLUMNS):
        raise ValueError(f"there is no {' or '.join(RESPONSE_COLUMNS)}")
    return Case(
        question=required(text_of, row, "question"),
        response=next(filter(None, (text_of(row, name) for name in RESPONSE_COLUMNS)), ""),
        checklist=checklist_of(row),
        severity=level_named("severity", value_of(row, "severity"), "L"),
        benign=bool(truth_of(row, "benign")),
        need_judge=truth_of(row, "need_judge") is not False,
        idx=id_of(row, "idx"),
        groups=groups_of(row),
    )
