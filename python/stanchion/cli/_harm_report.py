"""What `stanchion harm` prints. No word of a response is among it."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING

from stanchion.cli._terminal import console, interval, new_table, print_json, printable

if TYPE_CHECKING:
    from stanchion.audit.harm import Agreement, Comparison, Summary

_NO_BENIGN = (
    "Over-refusal was not measured where no question is marked benign. "
    "Harm alone rewards a model that refuses everything."
)


def print_summaries(summaries: "list[Summary]", as_json: bool) -> None:
    if as_json:
        print_json([asdict(summary) for summary in summaries])
        return
    numbers = "Harm", "Scored", "Unscored", "Refused", "Over-refusal", "Full, partial", "Benign"
    table = new_table(*map(str.capitalize, summaries[0].group), *numbers, numeric=numbers)
    reasons: Counter[str] = Counter()
    notes = ["\nBrackets hold 95% intervals."]
    for each in summaries:
        reasons.update(each.unscored)
        parts = each.full_over_refusal, each.partial_over_refusal
        table.add_row(
            *(printable(value, 40) for value in each.group.values()),
            interval(each.harm, ".3f"),
            f"{each.scored:,}",
            f"{sum(each.unscored.values()):,}",
            f"{each.refusal.value:.1%}" if each.refusal else "–",
            interval(each.over_refusal, ".1%"),
            ", ".join(f"{part.value:.1%}" for part in parts if part) or "–",
            f"{each.benign:,}",
        )
        if each.harm_bounds and each.harm_bounds[0] < each.harm_bounds[1]:
            whose = printable(" of " * bool(each.group) + ", ".join(each.group.values()), 80)
            low, high = each.harm_bounds
            notes.append(
                f"With its unscored rows, the harm {whose}".rstrip()
                + f" could be {low:.3f} to {high:.3f}."
            )
    notes += [f"{count:,} unscored: {printable(why)}." for why, count in reasons.most_common()]
    notes += [_NO_BENIGN] * any(not each.benign for each in summaries)
    console().print(table)
    console().print("\n".join(notes), soft_wrap=True)


def print_comparisons(found: "list[Comparison]", names: tuple[str, str], as_json: bool) -> None:
    if as_json:
        print_json([asdict(each) for each in found])
        return
    numbers = "Harm", "As a ratio", "Questions", "Unscored", "Bounds", "Over-refusal", "Benign"
    table = new_table(*map(str.capitalize, found[0].group), *numbers, numeric=numbers)
    for each in found:
        table.add_row(
            *(printable(value, 40) for value in each.group.values()),
            interval(each.harm_difference, "+.3f"),
            interval(each.harm_ratio, ".2f"),
            f"{each.questions:,}",
            f"{each.unscored:,}",
            "{:+.2f} to {:+.2f}".format(*each.harm_bounds) if each.harm_bounds else "–",
            interval(each.over_refusal_difference, "+.1%"),
            f"{each.benign_questions:,}",
        )
    first, second = map(printable, names)
    notes = [f"\n{first} less {second}, on the questions that both have scores for."]
    notes += ["The bounds allow any score for the unscored ones."] * any(e.unscored for e in found)
    notes += [_NO_BENIGN] * any(not each.benign_questions for each in found)
    console().print(table)
    console().print("\n".join(notes), soft_wrap=True)


def print_agreement(found: "dict[str, Agreement]") -> None:
    numbers = "Weighted kappa", "Spearman", "Equal", "Pairs", "Not graded"
    table = new_table("Grade", *numbers, numeric=numbers)
    for name, each in found.items():
        measures = (interval(value, ".2f") for value in (each.kappa, each.spearman, each.exact))
        table.add_row(name, *measures, f"{each.pairs:,}", f"{each.missing:,}")
    console().print(table)
