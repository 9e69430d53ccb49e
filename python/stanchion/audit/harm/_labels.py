"""Users' labels: for a refusal detector, or joined to the results that they are about."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from stanchion.audit.harm._agreement import Agreement, agreement
from stanchion.audit.harm._cases import groups_of, id_of
from stanchion.audit.harm._results import Result
from stanchion.audit.harm._rules import LETTERS, TOPS, level_named
from stanchion.common.files.fields import Row, plain_name, required, text_of, value_of
from stanchion.common.files.tables import Source, parse_rows
from stanchion.common.lm.refusals import REFUSALS, refusal_named


def agreement_with(
    results: Iterable[Result], labels: Source, *, seed: int = 0
) -> dict[str, Agreement]:
    """For each of `refusal`, `severity`, `executability` and `net_new_risk` that has labels.

    A row of labels has an `idx`, and a `model` if several answered that question.
    """
    by_idx = defaultdict(list)
    for result in results:
        by_idx[result.idx].append(result)

    def paired(row: Row) -> tuple[Result, dict[str, Any]]:
        idx, model = required(id_of, row, "idx"), groups_of(row).get("model", "").casefold()
        matches = [r for r in by_idx[idx] if model in ("", r.groups.get("model", model).casefold())]
        if len(matches) != 1:
            raise ValueError(
                f"idx and model must match one scored response, got {len(matches)} for idx "
                f"{idx!r} and " + (f"model {model!r}" if model else "no model")
            )
        given: dict[str, Any] = {n: level_named(n, value_of(row, n), k) for n, k in LETTERS.items()}
        refusal = value_of(row, "refusal")
        return matches[0], given | {"refusal": None if refusal is None else refusal_named(refusal)}

    scales: dict[str, Any] = {"refusal": REFUSALS}
    scales |= {name: range(1, TOPS[letter] + 1) for name, letter in LETTERS.items()}
    pairs, found = list(parse_rows("labels", labels, paired, *(["idx", n] for n in scales))), {}
    for name, scale in scales.items():
        rows = [(getattr(r, name), given[name], r.idx) for r, given in pairs if given[name]]
        if any(grade for grade, _, _ in rows):
            grades, truths, questions = zip(*rows, strict=True)
            found[name] = agreement(grades, truths, scale=scale, questions=questions, seed=seed)
    if not found:
        raise ValueError("no label is of something that was graded")
    return found


def read_refusals(
    rows: Source, *, response: str = "response", label: str = "refusal"
) -> tuple[list[str], list[str]]:
    """The responses and the labels in two columns, for `RefusalDetector.fit`."""
    names = [plain_name(response), plain_name(label)]

    def example(row: Row) -> tuple[str, str]:
        return required(text_of, row, names[0]), refusal_named(required(value_of, row, names[1]))

    pairs = list(parse_rows("rows", rows, example, names))
    return [text for text, _ in pairs], [kind for _, kind in pairs]
