"""Scoring a file into a file, in a run that can be interrupted and resumed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stanchion.audit.hallucination import _rows, _settings
from stanchion.common.fields import Row
from stanchion.common.progress import track
from stanchion.common.row_log import RowLog
from stanchion.common.stored import check_version
from stanchion.common.tables import Record, read_table


@dataclass(frozen=True)
class RunSummary:
    """Of the output's `rows`, `resumed` were already there, and `failed` have a `detect_error`."""

    rows: int
    resumed: int
    failed: int


def read_questions(path: Path) -> Iterator[Record]:
    return read_table(path, ["question"])


def check_files(source: Path, output: Path) -> int:
    """Reads the whole input, so that a fault in it stops a run at the start. Returns its rows."""
    if output.suffix.lower() not in (".jsonl", ".ndjson"):
        raise ValueError(f"the output is JSON Lines, so its name must end in .jsonl, got {output}")
    if output.exists() and output.samefile(source):
        raise ValueError(f"the output must not be the input, got {output} for both")
    count = 0
    for record in read_questions(source):
        try:
            _rows.check_row(record.fields)
        except ValueError as error:
            raise ValueError(f"{source}, {record.place}: {error}") from None
        count += 1
    return count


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
        elif provenance.get("input") != _rows.row_hash(record.fields):
            raise refusal(f"has another row in the place of {source}, {record.place}")
        written += 1
    return written, failed
