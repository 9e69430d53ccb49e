"""What the hallucination commands print."""

import heapq
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from rich.text import Text

from stanchion.audit.hallucination import Calibration, Evaluation, RunSummary, read_scores
from stanchion.cli._terminal import console, new_table, print_error, print_json, printable
from stanchion.common.files.fields import Row, texts_of, value_of

_ERROR = "detect_error"
_MOST_CHARACTERS = 320
_ERROR_RATES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4)
_WITHHELD_PERCENT = (25, 50)


def print_run(output: Path, summary: RunSummary, show: int, *, as_json: bool) -> None:
    if as_json:
        counted = {name: getattr(summary, name) for name in ("rows", "resumed", "failed")}
        print_json({"output": output, **counted})
        return
    notes: Counter[str] = Counter()

    def scored_rows() -> Iterator[tuple[int, Row]]:
        for number, row in enumerate(read_scores(output), 1):
            if row[_ERROR] is None:
                notes["empty samples left out"] += row["empty_samples"]
                notes["answers cut at --max-tokens"] += row["truncated_samples"]
                notes["answers cut at --max-tokens"] += row["response_truncated"]
                notes["rows flagged"] += bool(row["flagged"])
                yield number, row

    worst = heapq.nlargest(show or 1, scored_rows(), key=lambda item: _doubt(item[1]))[:show]
    out = console()
    if worst:
        is_calibrated = any(row["p_wrong"] is not None for _, row in worst)
        numeric = ("Row", "Risk", *["P(wrong)"] * is_calibrated)
        table = new_table(
            "Row", "Question", "Answer", "Evidence", *numeric[1:], numeric=numeric, spaced=True
        )
        has_colour = out.color_system is not None
        for number, row in worst:
            table.add_row(
                str(number),
                printable(value_of(row, "question"), 120),
                _answer(row, has_colour),
                _evidence(row),
                _risk(row),
                *[_probability(row)] * is_calibrated,
            )
        out.print(table)
        out.print(
            "\nRiskiest first. From a risk of 0.5, do not trust an answer unchecked. "
            f"{'Highlighted' if has_colour else '*Starred*'} words are wrong or unsupported."
        )
    counts = [f"{count:,} {what}" for what, count in notes.items() if count]
    counts += [f"{summary.resumed:,} rows kept from an earlier run"] * bool(summary.resumed)
    detail = f" ({'; '.join(counts)})" if counts else ""
    scored = f"{summary.rows - summary.failed:,} of {summary.rows:,} rows scored"
    out.print(f"{scored}, in {printable(output)}{detail}.", soft_wrap=True)


def _verdict(row: Row) -> Row:
    """Rows of format 1 have none."""
    return row if "checker" in row["detector"] else {"sentences": [], "spans": []}


def _doubt(row: Row) -> tuple[float, float]:
    return (1.0 if row["p_wrong"] is None else row["p_wrong"]), _verdict(row).get("risk", 0)


def _risk(row: Row) -> str:
    if "risk" not in (verdict := _verdict(row)):
        return ""
    notes = [verdict["kind"]] * (verdict["kind"] != "answer")
    notes += ["not English"] * (verdict.get("language_measured") is False)
    return "\n".join([f"{verdict['risk']:.2f}", *map(printable, notes)])


def _riskiest(row: Row) -> Row:
    return max(_verdict(row)["sentences"], key=lambda each: each["risk"], default={})


def _probability(row: Row) -> str:
    probability = "" if row["p_wrong"] is None else f"{row['p_wrong']:.0%}"
    return f"{probability}\nflagged" if row["flagged"] else probability


def _answer(row: Row, has_colour: bool) -> Text:
    """Of a long one, the part from its riskiest sentence on."""
    response, sentences = str(value_of(row, "response") or ""), _verdict(row)["sentences"]
    if not response.strip():
        return Text("(empty)")
    first = place = sentences[0]["start"] if sentences else 0
    if len(response) - first > _MOST_CHARACTERS and sentences:
        place = _riskiest(row)["start"]
    text, end = Text("… " * (place > first)), place + _MOST_CHARACTERS

    def shown(start: int, stop: int) -> str:
        return printable(f"|{response[start:stop]}|")[1:-1]  # which keeps the spaces at its ends

    for span in _verdict(row)["spans"]:
        if place <= span["start"] < end:
            words = shown(span["start"], span["end"])
            text.append(shown(place, span["start"]))
            text.append(words if has_colour else f"*{words}*", style="bold red")
            place = span["end"]
    return text.append(shown(place, end) + "…" * (max(place, end) < len(response)))


def _evidence(row: Row) -> str:
    evidence = _riskiest(row).get("evidence")
    if evidence and (evidence.get("source") == "context" or len(row["sentences"]) > 1):
        source = "Context" if evidence.get("source") == "context" else "A sample"
        return f"{source}: {printable(evidence.get('text'), 240)}"
    return _samples(row) or (
        "Nothing in the context" if _riskiest(row).get("risk", 0) > 0.5 else ""
    )


def _samples(row: Row) -> str:
    counts = Counter(filter(None, texts_of(row, "samples") or []))
    commonest = counts.most_common(3)
    # Long samples often open alike, so show them from where they part.
    columns = zip(*(text.split() for text, _ in commonest), strict=False)
    shared = len(list(takewhile(lambda words: len(set(words)) == 1, columns)))
    skipped = shared - 1 if len(commonest) > 1 and shared > 2 else 0
    lines = [
        f"{count}× {'…' * bool(skipped)}{printable(' '.join(text.split()[skipped:]), 28)}"
        for text, count in commonest
    ]
    return "\n".join(lines + [f"and {len(counts) - 3} more"] * (len(counts) > 3))


def print_failures(output: Path, summary: RunSummary) -> None:
    for failure in summary.failures:
        print_error(failure)
    if more := summary.failed - len(summary.failures):
        print_error(f"{more:,} more rows have a {_ERROR} in {output}")


def print_evaluation(evaluation: Evaluation, against: str) -> None:
    withheld = [f"Errors at {percent}%" for percent in _WITHHELD_PERCENT]
    headers = ("AUROC", f"Minus {printable(against)}", *withheld, "ECE")
    table = new_table("Signal", *headers, numeric=headers)
    for name, quality in evaluation.signals.items():
        auroc, gap = quality.auroc, quality.differences.get(against)
        table.add_row(
            printable(name),
            f"{auroc.value:.3f} ({auroc.low:.2f}, {auroc.high:.2f})",
            "" if gap is None else f"{gap.value:+.3f} ({gap.low:+.2f}, {gap.high:+.2f})",
            *(f"{quality.rejection_curve[percent]:.0%}" for percent in _WITHHELD_PERCENT),
            "" if quality.calibration_error is None else f"{quality.calibration_error:.3f}",
        )
    out = console()
    out.print(table)
    out.print(
        f"\n{evaluation.rows:,} rows, {evaluation.wrong / evaluation.rows:.0%} wrong; "
        f"{evaluation.skipped:,} skipped for lack of a label or a signal. An AUROC of 0.5 is "
        "chance; intervals are 95%. Errors: the share still wrong after withholding that many of "
        "the most doubtful answers. ECE: calibration error."
    )
    if spans := evaluation.spans:
        out.print(
            f"\nSpans, by characters: precision {spans.precision:.2f}, recall {spans.recall:.2f}, "
            f"F1 {spans.f1:.2f}. Marking everything has an F1 of {spans.f1_of_everything:.2f}."
        )


def print_calibration(calibration: Calibration, output: Path, *, as_json: bool) -> None:
    points = []
    for error_rate in _ERROR_RATES:
        with suppress(ValueError):  # the rows do not support a rate this low
            threshold = calibration.threshold(error_rate)
            flagged = float((calibration.held_out > threshold).mean())
            points.append({"error_rate": error_rate, "threshold": threshold, "flagged": flagged})
    rows = len(calibration.held_out)
    if as_json:
        print_json(
            {"output": output, "rows": rows, "signals": calibration.signals, "thresholds": points}
        )
        return
    out = console()
    out.print(printable(f"Fitted on {rows:,} rows, over {', '.join(calibration.signals)}."))
    out.print(f"Saved in {printable(output)}.\n", soft_wrap=True)
    headers = ("--error-rate", "Flags P(wrong) above", "Answers flagged")
    table = new_table(*headers, numeric=headers)
    for point in points:
        table.add_row(
            str(point["error_rate"]), f"{point['threshold']:.3f}", f"{point['flagged']:.0%}"
        )
    out.print(table if points else f"These rows support no --error-rate up to {_ERROR_RATES[-1]}.")
