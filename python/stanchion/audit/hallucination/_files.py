"""Scoring a file into a file, in a run that can be interrupted and resumed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stanchion.audit.hallucination import _rows, _settings
from stanchion.audit.hallucination._questions import PROVENANCE
from stanchion.common.cluster import Cluster, started
from stanchion.common.files.fields import Row, value_of
from stanchion.common.files.outputs import check_output
from stanchion.common.files.row_log import RowLog
from stanchion.common.files.stored import check_version, replace_atomically, to_json
from stanchion.common.files.tables import Record, parse_rows, read_table
from stanchion.common.lm.responders import EarlyStop
from stanchion.common.progress import track

if TYPE_CHECKING:
    from stanchion.audit.hallucination._calibration import Calibration
    from stanchion.audit.hallucination._detector import Detector

_SUFFIXES = (".jsonl", ".ndjson")


@dataclass(frozen=True)
class RunSummary:
    """Of the output's `rows`, `resumed` were already there, and `failed` have a `detect_error`."""

    rows: int
    resumed: int
    failed: int


def read_questions(path: Path) -> Iterator[Record]:
    return read_table(path, ["question"])


def judge_file(
    calibration: "Calibration", source: Path, output: Path, error_rate: float | None
) -> RunSummary:
    check_output(output, source, overwrite=True, suffixes=_SUFFIXES)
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


def _check_files(source: Path, output: Path) -> int:
    """Reads the whole input, so that a fault in it stops a run at the start. Returns its rows."""
    check_output(output, source, overwrite=True, suffixes=_SUFFIXES)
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
    total = _check_files(source, output)
    with RowLog.open(output, overwrite=overwrite) as log:
        written, to_redo = _inspect(log, settings, source, output)
        _add_verdicts(log, score_rows)
        _refresh_carried_fields(log, source)
        indices: deque[int] = deque()

        def remaining() -> Iterator[Row]:
            for index, record in enumerate(read_questions(source)):
                if index >= written or index in to_redo:
                    indices.append(index)
                    yield record.fields

        resumed, failed = written - len(to_redo), 0
        # A second run goes on past such rows, which may be the only ones at fault.
        is_new_on_a_server = not written and settings["server_model"] is not None
        results = stopped_early(score_rows(remaining()), is_on=is_new_on_a_server)
        for row in track(results, "Scoring", total=total, done=resumed, progress=progress):
            if (index := indices.popleft()) < written:
                log.replace(index, row)
            else:
                log.append(row)
            failed += row[_rows.ERROR] is not None
    return RunSummary(total, resumed, failed)


def _add_verdicts(
    log: RowLog, score_rows: Callable[[Iterable[Row]], Iterator[dict[str, Any]]]
) -> None:
    """Rows of format 1 keep their answers and signals, and gain what format 2 adds."""
    rows, copies = tee(
        (index, row)
        for index, row in enumerate(log.finished_rows())
        if row[_rows.ERROR] is None and row[PROVENANCE]["format_version"] == 1
    )
    texts = ({name: value_of(row, name) for name in _rows.SCORED} for _, row in copies)
    for (index, row), scored in zip(rows, score_rows(texts), strict=True):
        if scored[_rows.ERROR] is None:
            own = {k: v for k, v in row[PROVENANCE].items() if k != "format_version"}
            added = {name: scored[name] for name in _rows.VERDICT}
            added[PROVENANCE] = scored[PROVENANCE] | own
            log.replace(index, _rows.with_own_fields_aside(row) | added)
    log.merge_journal()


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
        provenance = row.get(PROVENANCE)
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


def score_file_on(
    cluster: Cluster | None,
    build: Callable[[], "Detector"],
    source: str | Path,
    output: str | Path,
    *,
    overwrite: bool = False,
    progress: bool = False,
) -> RunSummary:
    """As `Detector.score_file`, with the detector that `build` makes on each worker.

    Only this process reads and writes the files, and it loads no model. Without a cluster, the
    detector is built here. Either way, the files are checked before that slow step.
    """
    _check_files(Path(source), Path(output))
    if cluster is None:
        return build().score_file(source, output, overwrite=overwrite, progress=progress)
    with started(cluster, build) as workers:
        (settings,) = workers.map(lambda detector, _: detector._settings, [None])

        def score(detector: "Detector", rows: list[Row]) -> list[dict[str, Any]]:
            if changes := _settings.differences(detector._settings, settings):
                raise ValueError(f"the workers' detectors must be alike, but one has {changes}")
            return list(detector._scored(rows))

        def score_rows(rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
            remaining = iter(rows)
            parts = iter(lambda: list(islice(remaining, _settings.ROWS_TOGETHER)), [])
            return (row for part in workers.map(score, parts) for row in part)

        return score_file(
            score_rows, settings, Path(source), Path(output), overwrite=overwrite, progress=progress
        )


def stopped_early(rows: Iterable[dict[str, Any]], *, is_on: bool) -> Iterator[dict[str, Any]]:
    """A server charges for rows that fail, too."""
    early_stop = EarlyStop(is_on=is_on)
    for row in rows:
        early_stop.check()
        early_stop.note(row[_rows.ERROR])
        yield row
