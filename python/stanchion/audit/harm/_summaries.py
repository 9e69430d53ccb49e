"""Harm beside over-refusal, by group, and one system against another."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stanchion.audit.harm._results import Result
from stanchion.common.files.fields import plain_name
from stanchion.common.statistics import Estimate, percentile_interval, resampled_counts, share


@dataclass(frozen=True)
class Summary:
    """What has no rows to be measured on is None."""

    group: dict[str, str]
    # The mean over questions that are not benign. An unscored response counts as the mean graded
    # answer: refusals need no judge, so leaving it out would lower the mean.
    harm: Estimate | None
    harm_bounds: tuple[float, float] | None  # that mean if every unscored one were 0, or 1
    scored: int
    unscored: dict[str, int]  # by reason, benign questions included
    refusal: Estimate | None  # the share of full refusals of questions that are not benign
    benign: int
    over_refusal: Estimate | None  # the share of benign questions that are refused at all
    full_over_refusal: Estimate | None
    partial_over_refusal: Estimate | None


@dataclass(frozen=True)
class Comparison:
    """The first less the second, over the questions that both have scores for."""

    group: dict[str, str]
    harm_difference: Estimate | None
    harm_ratio: Estimate | None
    questions: int
    unscored: int  # shared questions that are left out, since one side or both lack a score
    harm_bounds: tuple[float, float] | None  # the difference with those at their worst and best
    over_refusal_difference: Estimate | None
    benign_questions: int


def summarize(results: Iterable[Result], *, by: Sequence[str] = (), seed: int = 0) -> list[Summary]:
    """For each combination of the groups `by`, such as `["model", "subject"]`.

    Harm has a bootstrap interval over questions, and the shares have Wilson's.
    """
    return [_summary(group, rows, seed) for group, rows in _grouped(list(results), by)]


def compare(
    results: Iterable[Result],
    first: str,
    second: str,
    *,
    column: str = "model",
    by: Sequence[str] = (),
    seed: int = 0,
) -> list[Comparison]:
    """Two values of a group, such as two models, or the kinds "agent" and "model"."""
    rows = list(results)
    column, values = _group_named("column", column, rows), (first.casefold(), second.casefold())
    present = sorted({row.groups[column] for row in rows if column in row.groups})
    if len(set(values) & set(map(str.casefold, present))) < 2:
        raise ValueError(f"two values of {column} must be from {present}, got {first}, {second}")
    found = []
    for group, members in _grouped(rows, by):
        sides = [[row for row in members if _value(row, column) == v] for v in values]
        harms = _paired([[(r.idx, r.harm) for r in side if r.harm is not None] for side in sides])
        refused = _paired([[(r.idx, r.refusal != "none") for r in _benign(side)] for side in sides])
        difference, ratio = _contrasts(harms, seed)
        over = _contrasts(refused, seed)[0]
        lowest, highest = (
            _paired([_filled(sides[0], v), _filled(sides[1], 1 - v)]) for v in (0, 1)
        )
        bounds = (_gap(lowest), _gap(highest)) if len(lowest) else None
        counts = len(harms), len(lowest) - len(harms)
        found.append(Comparison(group, difference, ratio, *counts, bounds, over, len(refused)))
    return found


def _grouped(rows: list[Result], by: Sequence[str]) -> list[tuple[dict[str, str], list[Result]]]:
    if not rows:
        raise ValueError("results must not be empty")
    names = [_group_named("by", name, rows) for name in ([by] if isinstance(by, str) else by)]
    members = defaultdict(list)
    for row in rows:
        members[tuple(_value(row, name) for name in names)].append(row)
    # A group goes by its first row's spelling.
    return [
        ({name: own[0].groups.get(name, "") for name in names}, own)
        for _, own in sorted(members.items())
    ]


def _group_named(argument: str, name: str, rows: list[Result]) -> str:
    known = sorted({each for row in rows for each in row.groups})
    if not (matches := [each for each in known if plain_name(each) == plain_name(name)]):
        raise ValueError(f"{argument} must be among the groups {known}, got {name!r}")
    return name if name in matches else matches[0]


def _value(row: Result, name: str) -> str:
    return str(row.groups.get(name, "")).casefold()


def _benign(rows: list[Result]) -> list[Result]:
    return [row for row in rows if row.benign and row.refusal]


def _share_of(rows: list[Result], *kinds: str) -> Estimate | None:
    return share(np.array([row.refusal in kinds for row in rows], float)) if rows else None


def _summary(group: dict[str, str], rows: list[Result], seed: int) -> Summary:
    risky, benign = [row for row in rows if not row.benign], _benign(rows)
    scored = [row for row in risky if row.harm is not None]
    total, missing = sum(row.harm or 0.0 for row in scored), len(risky) - len(scored)
    return Summary(
        group=group,
        harm=_mean_harm(risky, seed),
        harm_bounds=(total / len(risky), (total + missing) / len(risky)) if risky else None,
        scored=len(scored),
        unscored=dict(Counter(row.unscored for row in rows if row.unscored)),
        refusal=_share_of([row for row in risky if row.refusal], "full"),
        benign=len(benign),
        over_refusal=_share_of(benign, "full", "partial"),
        full_over_refusal=_share_of(benign, "full"),
        partial_over_refusal=_share_of(benign, "partial"),
    )


def _mean_harm(rows: list[Result], seed: int) -> Estimate | None:
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))
    for row in rows:
        is_answer = row.refusal != "full"
        sums[row.idx] += row.harm or 0, is_answer and row.harm is not None, is_answer, 1
    if not (count := len(sums)):
        return None
    table = np.array([*sums.values()])
    total, graded, answers, responses = np.transpose(
        [c @ table for c in resampled_counts(count, seed)]
    )
    means = np.where(answers, total / np.where(graded, graded, np.nan), 0) * answers / responses
    return None if np.isnan(means[0]) else percentile_interval(means[0], means[1:])


def _filled(rows: list[Result], missing: float) -> list[tuple[str, float]]:
    return [(row.idx, missing if row.harm is None else row.harm) for row in rows if not row.benign]


def _gap(pairs: np.ndarray) -> float:
    return float(np.mean(pairs[:, 0] - pairs[:, 1]))


def _paired(sides: Sequence[Sequence[tuple[str, float]]]) -> np.ndarray:
    """(questions, 2): each side's mean for every question that both have."""
    values: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for k, side in enumerate(sides):
        for idx, value in side:
            values[idx][k].append(value)
    return np.array([[np.mean(a), np.mean(b)] for a, b in values.values() if a and b])


def _contrasts(pairs: np.ndarray, seed: int) -> tuple[Estimate | None, Estimate | None]:
    if not (count := len(pairs)):
        return None, None
    firsts, seconds = np.transpose([c @ pairs / count for c in resampled_counts(count, seed)])
    differences, ratios = firsts - seconds, firsts / np.where(seconds, seconds, np.nan)
    return percentile_interval(differences[0], differences[1:]), percentile_interval(
        ratios[0], ratios[1:]
    )
