"""Fitting and mapping a file, or a folder of shards, here or on a cluster."""

import re
import warnings
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone

from stanchion.common.cluster import Cluster, mapped
from stanchion.common.files.folder import new_folder
from stanchion.common.files.outputs import check_output
from stanchion.common.progress import track
from stanchion.serve.embeddings._diagnosis import MismatchWarning
from stanchion.serve.embeddings._files import (
    count_rows,
    model_of,
    open_embeddings,
    shards_of,
    suffix_of,
    write_embeddings,
)
from stanchion.serve.embeddings._pairs import Pairs
from stanchion.serve.embeddings._vectors import RowError, as_labels, one_ahead, rows_from, spans

if TYPE_CHECKING:
    from stanchion.serve.embeddings._adapter import Adapter

_Job = tuple[Path, Path, Any]


def read_pairs(
    adapter: "Adapter", new: Path, old: Path, groups: Any, cluster: Cluster | None
) -> Pairs:
    news, olds = shards_of(new), shards_of(old)
    if new.samefile(old):
        raise ValueError(f"old and new must be two models' files, got {old} twice")
    warn_if_named_the_other_way(new, old)
    require_model(new, adapter.new_model, adapter.old_model)
    require_model(old, adapter.old_model, adapter.new_model)
    _require_shards(new, cluster)
    if new.is_dir() != old.is_dir():
        raise ValueError(f"{new} and {old} must both be files, or both folders")
    if new.is_dir() and (
        odd := {p.relative_to(new) for p in news} ^ {p.relative_to(old) for p in olds}
    ):
        raise ValueError(
            f"{new} and {old} must have shards of the same names; one lacks {min(odd)}"
        )
    parts: list[Any] = [None] * len(news)
    if groups is not None:
        ends = np.cumsum([count_rows(path) for path in news])
        parts = np.split(as_labels("groups", groups, int(ends[-1])), ends[:-1])
    is_shown = adapter.progress and len(news) > 1
    reader = clone(adapter).set_params(progress=adapter.progress and not is_shown)
    found = mapped(cluster, _read, reader, zip(news, olds, parts, strict=True))
    shown = track(found, "Reading", total=len(news), unit="shard", progress=is_shown)
    pairs: Pairs = reduce(_merged, shown)[0]
    return pairs


def write_mapped(
    adapter: "Adapter", new: Path, output: Path, options: dict[str, bool], cluster: Cluster | None
) -> int:
    require_model(new, adapter.new_model, adapter.old_model)
    _require_shards(new, cluster)
    mapper = clone(adapter)
    mapper._fit, mapper._pairs = adapter._fitted, None  # the workers need no pairs
    if not new.is_dir():
        suffix_of(output)
        check_output(output, new, overwrite=True)
        return _write(mapper, (new, output, (adapter.progress, options)))
    if output.resolve().is_relative_to(new.resolve()):
        raise ValueError(f"{output} must lie apart from the input {new}; choose another name")
    shards = shards_of(new)
    with new_folder(output) as draft:
        jobs = [(path, draft / path.relative_to(new), (False, options)) for path in shards]
        counts = mapped(cluster, _write, mapper, jobs)
        total = sum(
            track(counts, "Mapping", total=len(jobs), unit="shard", progress=adapter.progress)
        )
        for left in draft.rglob(".*.tmp"):  # by a worker that was killed
            left.unlink()
        if missing := [path for _, path, _ in jobs if not path.exists()]:
            raise OSError(f"{missing[0].name} is not here; {output} must be on shared storage")
    return int(total)


def require_model(path: Path, model: str | None, other: str | None = None) -> None:
    if (found := model_of(path)) and model and found != model:
        hint = ". Were old and new swapped?" * (other in (found, model))
        raise ValueError(f"{path} must hold embeddings of {model}, and says {found}{hint}")


def warn_if_named_the_other_way(new: Path, old: Path) -> None:
    """Nothing in the pairs themselves says which model is the new one."""
    in_new, in_old = ({*re.findall("[a-z]+", str(path).casefold())} for path in (new, old))
    if "old" in in_new - in_old or "new" in in_old - in_new:
        message = f"the old model's file is {old}, and the new one's {new}. Were they swapped?"
        warnings.warn(message, MismatchWarning, stacklevel=4)


def _require_shards(path: Path, cluster: Cluster | None) -> None:
    if cluster is not None and not path.is_dir():
        raise ValueError(f"a cluster needs a folder of shards to share out, got {path}")


def _read(adapter: "Adapter", job: _Job) -> tuple[Pairs, Path]:
    new, old = open_embeddings(job[0]), open_embeddings(job[1])
    try:
        with rows_from(new=new.path, old=old.path):
            pairs = adapter._read(new.rows, old.rows, job[2], None, is_part=True)
    except RowError:
        raise
    except ValueError as error:
        raise ValueError(f"{new.path}: {error}") from None
    return pairs, new.path


def _merged(first: tuple[Pairs, Path], second: tuple[Pairs, Path]) -> tuple[Pairs, Path]:
    widths = [pairs.moments.xy.shape for pairs, _ in (first, second)]
    if widths[0] != widths[1]:
        raise ValueError(f"{second[1]}: the widths must be {widths[0]} as before, got {widths[1]}")
    return first[0].plus(second[0]), first[1]


def _write(adapter: "Adapter", job: _Job) -> int:
    source, name = open_embeddings(job[0]), str(job[0])
    rows, (progress, options) = adapter._checked(name, source.rows, "new"), job[2]
    parts = list(spans(len(rows), max(adapter._widths)))
    shown = track(parts, "Mapping", unit="block", progress=progress and len(parts) > 1)
    made = one_ahead(partial(adapter._fitted.mapped, name, rows, **options), parts)
    blocks = (block for _, block in zip(shown, made, strict=True))
    write_embeddings(job[1], blocks, adapter._widths[1], source, adapter.old_model)
    return len(rows)
