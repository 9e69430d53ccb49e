"""One file, scored by a detector on each worker of a cluster."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from stanchion.audit.hallucination import _files, _settings
from stanchion.audit.hallucination._defaults import ROWS_TOGETHER
from stanchion.audit.hallucination._detector import Detector
from stanchion.common.cluster import Cluster, started
from stanchion.common.files.fields import Row


def score_file_on(
    cluster: Cluster,
    build: Callable[[], Detector],
    source: str | Path,
    output: str | Path,
    *,
    overwrite: bool = False,
    progress: bool = False,
) -> _files.RunSummary:
    """As `Detector.score_file`, with the detector that `build` makes on each worker.

    Only this process reads and writes the files, and it loads no model.
    """
    with started(cluster, build) as workers:
        (settings,) = workers.map(lambda detector, _: detector._settings, [None])

        def score(detector: Detector, rows: list[Row]) -> list[dict[str, Any]]:
            if changes := _settings.differences(detector._settings, settings):
                raise ValueError(f"the workers' detectors must be alike, but one has {changes}")
            return list(detector.score_rows(rows))

        def score_rows(rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
            remaining = iter(rows)
            parts = iter(lambda: list(islice(remaining, ROWS_TOGETHER)), [])
            return (row for part in workers.map(score, parts) for row in part)

        return _files.score_file(
            score_rows, settings, Path(source), Path(output), overwrite=overwrite, progress=progress
        )
