"""Scoring a file into a file, in a run that can be interrupted and resumed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import Any

from stanchion.audit.hallucination import _rows, _settings
from stanchion.audit.hallucination._calibration import Calibration
from stanchion.common.files.fields import Row
from stanchion.common.files.outputs import check_output
from stanchion.common.files.row_log import RowLog
from stanchion.common.files.stored import check_version, replace_atomically, to_json
from stanchion.common.files.tables import Record, parse_rows, read_table
from stanchion.common.progress import track


@dataclass(frozen=True)
class RunSummary:
    """Of the output's `rows`, `resumed` were already there, and `failed` have a `detect_error`."""

    rows: int
    resumed: int
    failed: int


def read_questions(path: Path) -> Iterator[Record]:
    return read_table(path, ["question"])


def _check_output(source: Path, output: Path) -> None:
    if output.suffix.lower() not in (".jsonl", ".ndjson"):
        raise ValueError(f"the output is JSON Lines, so its name must end in .jsonl, got {output}")
    check_output(output, source)


def judge_file(
    calibration: Calibration, source: Path, output: Path, error_rate: float | None
) -> RunSummary:
    _check_output(source, output)
    records, copies = tee(read_table(source, [_rows.ERROR]))
    judged = calibration.apply((copy.fields for copy in copies), error_rate=error_rate)
    rows = failed = 0
    with replace_atomically(output) as file:
        for record in records:
            try:
                _rows.require_as_written(record.fields)
                row = next(judged)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{source}, {record.place}: {error}") from None
            file.write(to_json(row) + b"\n")
            rows, failed = rows + 1, failed + (row[_rows.ERROR] is not None)
    return RunSummary(rows, 0, failed)


def check_files(source: Path, output: Path) -> int:
    """Reads the whole input, so that a fault in it stops a run at the start. Returns its rows."""
    _check_output(source, output)
    return sum(1 for _ in parse_rows("source", source, _rows.check_row, ["question"]))


def score_file(
    score_rows: Callable[[Iterable[Row]], Iterator[dict[str, Any]]],
    settings: Row,
    source: Path,
    output: Path,
    *,
    overwrite: bool,
    progress: bool,
) -> RunSummary:
    total = check_files(source, output)
    with RowLog.open(output, overwrite=overwrite) as log:
        written, to_redo = _inspect(log, settings, source, output)
        _refresh_carried_fields(log, source)
        indices: deque[int] = deque()

        def remaining() -> Iterator[Row]:
            for index, record in enumerate(read_questions(source)):
                if index >= written or index in to_redo:
                    indices.append(index)
                    yield record.fields

        resumed, failed = written - len(to_redo), 0
        results = score_rows(remaining())
        for row in track(results, "Scoring", total=total, done=resumed, progress=progress):
            if (index := indices.popleft()) < written:
                log.replace(index, row)
            else:
                log.append(row)
            failed += row[_rows.ERROR] is not None
    return RunSummary(total, resumed, failed)


def _refresh_carried_fields(log: RowLog, source: Path) -> None:
    """So that labels can be added to the input afterwards, without scoring it again."""
    pairs = zip(log.finished_rows(), read_questions(source), strict=False)
    for index, (row, record) in enumerate(pairs):
        refreshed = row | _rows.carried_fields(record.fields)
        if to_json(refreshed) != to_json(row):
            log.replace(index, refreshed)
    log.merge_journal()


def _inspect(log: RowLog, settings: Row, source: Path, output: Path) -> tuple[int, set[int]]:
    """How many rows an earlier run wrote, and which of them failed. Refuses another run's rows."""

    def refusal(reason: str) -> ValueError:
        return ValueError(f"{output} {reason}; choose another output, or overwrite this one")

    records, written, failed = read_questions(source), 0, set()
    for row in log.finished_rows():
        provenance = row.get(_rows.PROVENANCE)
        if not isinstance(provenance, dict) or _rows.ERROR not in row:
            raise refusal("was not written by the detector")
        check_version(output, provenance.get("format_version"), _rows.FORMAT_VERSION)
        if (record := next(records, None)) is None:
            raise refusal(f"has more rows than {source}")
        if row[_rows.ERROR] is not None:  # the row or the settings may have been mended since
            failed.add(written)
        elif changes := _settings.differences(_settings.run_settings(provenance), settings):
            raise refusal(f"was scored with {changes}")
        elif provenance.get("input") != _rows.scored_fields_digest(record.fields):
            raise refusal(f"has another row in the place of {source}, {record.place}")
        written += 1
    return written, failed
