"""Scoring a file into a file, in a run that can be interrupted and resumed."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice, tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stanchion.audit.hallucination import _rows, _settings
from stanchion.audit.hallucination._logs import Columns, Log
from stanchion.audit.hallucination._questions import PROVENANCE
from stanchion.common.cluster import Cluster, started
from stanchion.common.files.fields import Row, value_of
from stanchion.common.files.locks import write_lock
from stanchion.common.files.outputs import check_output, write_csv
from stanchion.common.files.row_log import RowLog
from stanchion.common.files.stored import check_version, replace_atomically, to_json
from stanchion.common.files.tables import NoColumnError, parse_rows, read_table
from stanchion.common.lm.responders import EarlyStop
from stanchion.common.progress import track

if TYPE_CHECKING:
    from stanchion.audit.hallucination._calibration import Calibration
    from stanchion.audit.hallucination._detector import Detector

Scorer = Callable[[Iterable[Row]], Iterator[dict[str, Any]]]
Settings = Callable[[bool], Row]  # with True, also of a model that must be loaded for that

_SUFFIXES = (".jsonl", ".ndjson", ".csv")
_FAILURES_NAMED = 5


@dataclass(frozen=True)
class RunSummary:
    """Of the output's `rows`, `resumed` were already there, and `failed` have a `detect_error`.

    `failures` has the places and causes of the first five.
    """

    rows: int
    resumed: int
    failed: int
    failures: tuple[str, ...] = field(default=(), compare=False, repr=False)


def read_scores(path: str | Path) -> Iterator[dict[str, Any]]:
    """The rows of the detector's output, in JSON Lines or CSV, with their lists and numbers."""

    def checked(row: Row) -> dict[str, Any]:
        _rows.require_as_written(found := _rows.restored(row))
        return found

    return parse_rows("scores", path, checked, [_rows.ERROR])


def judge_file(
    calibration: "Calibration", source: Path, output: Path, error_rate: float | None
) -> RunSummary:
    check_output(output, source, overwrite=True, suffixes=_SUFFIXES)
    judge, failed = calibration._judge_of_rows(error_rate), Counter[bool]()

    def judged(row: Row) -> dict[str, Any]:
        _rows.require_as_written(row := _rows.restored(row))
        failed[row[_rows.ERROR] is not None] += 1
        return judge(row)

    rows = parse_rows("scores", source, judged, [_rows.ERROR])
    if output.suffix.lower() == ".csv":
        write_csv(output, _names_in(source), rows)
    else:
        with replace_atomically(output) as file:
            file.writelines(to_json(row) + b"\n" for row in rows)
    return RunSummary(failed.total(), 0, failed[True])


def _names_in(path: Path) -> list[str]:
    return [*{name: None for _, row in read_table(path, [_rows.ERROR]) for name in row}]


def check_files(source: Log, output: Path) -> int:
    """Reads the whole input, so that a fault in it stops a run at the start. Returns its rows."""
    check_output(output, *source.paths, overwrite=True, suffixes=_SUFFIXES)
    return sum(1 for _ in source)


@contextmanager
def _opened(output: Path, overwrite: bool) -> Iterator[RowLog]:
    """A CSV file is written at the end. Until then its rows are in a hidden file beside it."""
    if output.suffix.lower() != ".csv":
        with RowLog.open(output, overwrite=overwrite) as log:
            yield log
        return
    hidden = output.with_name(f".{output.name}.jsonl")
    with write_lock(output):
        if is_copy := output.exists() and not (overwrite or hidden.exists()):
            with replace_atomically(hidden) as file:
                try:
                    file.writelines(to_json(row) + b"\n" for row in read_scores(output))
                except NoColumnError:
                    raise _refusal(output, "was not written by the detector") from None
            copied = hidden.stat().st_mtime_ns
        try:
            with RowLog.open(hidden, overwrite=overwrite) as log:
                yield log
        except BaseException:
            if is_copy and hidden.stat().st_mtime_ns == copied:  # nothing is lost with it
                hidden.unlink()
            raise
        write_csv(output, _names_in(hidden), log.finished_rows())
        hidden.unlink()


def score_file(
    score_rows: Scorer,
    settings: Settings,
    source: Log,
    output: Path,
    *,
    overwrite: bool,
    progress: bool,
) -> RunSummary:
    total = check_files(source, output)
    with _opened(output, overwrite) as log:
        written, to_redo = _inspect(log, settings, source, output)
        _add_verdicts(log, score_rows)
        _refresh_carried_fields(log, source)
        places: deque[tuple[int, str]] = deque()

        def remaining() -> Iterator[Row]:
            for index, record in enumerate(source):
                if index >= written or index in to_redo:
                    places.append((index, record.place))
                    yield record.fields

        resumed, failed, failures = written - len(to_redo), 0, list[str]()
        # A second run goes on past such rows, which may be the only ones at fault.
        is_new_on_a_server = not written and settings(False)["server_model"] is not None
        results = stopped_early(score_rows(remaining()), is_on=is_new_on_a_server)
        for row in track(results, "Scoring", total=total, done=resumed, progress=progress):
            index, place = places.popleft()
            if index < written:
                log.replace(index, row)
            else:
                log.append(row)
            if row[_rows.ERROR] is not None and (failed := failed + 1) <= _FAILURES_NAMED:
                failures.append(f"{place}: {row[_rows.ERROR]}")
    return RunSummary(total, resumed, failed, tuple(failures))


def _add_verdicts(log: RowLog, score_rows: Scorer) -> None:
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


def _refresh_carried_fields(log: RowLog, source: Log) -> None:
    """So that labels can be changed in the input afterwards, without scoring it again."""
    pairs = zip(log.finished_rows(), source, strict=False)
    for index, (row, record) in enumerate(pairs):
        refreshed = _rows.refreshed(row, record.fields)
        if to_json(refreshed) != to_json(row):
            log.replace(index, refreshed)
    log.merge_journal()


def _refusal(output: Path, reason: str) -> ValueError:
    return ValueError(f"{output} {reason}; choose another output, or overwrite this one")


def _inspect(log: RowLog, settings: Settings, source: Log, output: Path) -> tuple[int, set[int]]:
    """How many rows an earlier run wrote, and which of them failed. Refuses another run's rows."""
    records, written, failed, refusal = iter(source), 0, set(), partial(_refusal, output)
    for row in log.finished_rows():
        provenance = row.get(PROVENANCE)
        if not isinstance(provenance, dict) or _rows.ERROR not in row:
            raise refusal("was not written by the detector")
        check_version(output, provenance.get("format_version"), _rows.FORMAT_VERSION)
        if (record := next(records, None)) is None:
            raise refusal(f"has more rows than {source.name}")
        if row[_rows.ERROR] is not None:  # the row or the settings may have been mended since
            failed.add(written)
        elif changes := _settings.differences(
            _settings.run_settings(provenance), settings(provenance.get("weights") is not None)
        ):
            raise refusal(f"was scored with {changes}")
        elif provenance.get("input") != _rows.scored_fields_digest(record.fields):
            raise refusal(f"has another row in the place of {record.place}")
        elif "carried" not in provenance:  # so a field may be from the input, or added by hand
            for name in _rows.left_over(row, record.fields):
                if row[name] is not None:
                    raise refusal(f"has a field {name!r} that {record.place} lacks")
        written += 1
    return written, failed


def score_file_on(
    cluster: Cluster | None,
    build: Callable[[], "Detector"],
    source: str | Path | Sequence[str | Path],
    output: str | Path,
    *,
    columns: Columns = None,
    overwrite: bool = False,
    progress: bool = False,
) -> RunSummary:
    """As `Detector.score_file`, with the detector that `build` makes on each worker.

    Only this process reads and writes the files, and it loads no model. Without a cluster, the
    detector is built here. Either way, the files are checked before that slow step.
    """
    check_files(log := Log(source, columns), output := Path(output))
    run = partial(score_file, source=log, output=output, overwrite=overwrite, progress=progress)
    if cluster is None:
        return run((detector := build())._scored, detector._settings)
    with started(cluster, build) as workers:

        @cache
        def settings_of(with_model: bool) -> Row:
            (found,) = workers.map(lambda detector, own: detector._settings(own), [with_model])
            return dict(found)

        settings = settings_of(False)

        def score(detector: "Detector", rows: list[Row]) -> list[dict[str, Any]]:
            if changes := _settings.differences(detector._settings(False), settings):
                raise ValueError(f"the workers' detectors must be alike, but one has {changes}")
            return list(detector._scored(rows))

        def score_rows(rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
            remaining = iter(rows)
            parts = iter(lambda: list(islice(remaining, _settings.ROWS_TOGETHER)), [])
            return (row for part in workers.map(score, parts) for row in part)

        return run(score_rows, settings_of)


def stopped_early(rows: Iterable[dict[str, Any]], *, is_on: bool) -> Iterator[dict[str, Any]]:
    """A server charges for rows that fail, too."""
    early_stop = EarlyStop(is_on=is_on)
    for row in rows:
        early_stop.check()
        early_stop.note(row[_rows.ERROR])
        yield row
