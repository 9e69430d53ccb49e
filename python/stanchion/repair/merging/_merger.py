"""The continual merger, which works through the base's tensors one at a time."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from stanchion._options import check_integer, check_number
from stanchion.common.lm.fingerprints import weights_digest
from stanchion.common.progress import track
from stanchion.repair.merging import _restoration
from stanchion.repair.merging._checkpoints import (
    Checkpoint,
    lora_of,
    rows_of,
    save_model,
    shapes_of,
)
from stanchion.repair.merging._components import Components, allocate, orthogonalised, refined
from stanchion.repair.merging._store import Store
from stanchion.repair.merging._tasks import Change, Task, is_stored_transposed

Keep = Literal["components", "weights"]
Items = Iterator[tuple[str, Tensor]]

_DEFAULTS: dict[str, Any] = {
    "rank": None,
    "average": r"embed|predictions\.decoder|"
    r"\b(wte|wpe|shared|lm_head|classifier|score|relative_attention_bias)\b",
    "keep": "components",
}
_BLOCK_ENTRIES = 2**19  # of an averaged tensor at a time. Stored states depend on it.


class ContinualMerger:
    """Merges fine-tuned copies of one base, in any order, without keeping them (GS3R).

    Args:
        base_state_dict: The base's tensors, or a `Checkpoint`. They must not change meanwhile.
        folder: Keeps the state on disk, and goes on from what is there. The other options are
            then those with which it began. With checkpoints, memory is that of a few tensors.
        rank: The most components per matrix; by default its shorter side.
        average: A pattern for the names of matrices that get the tasks' mean, as all other
            tensors do. By default, embeddings and heads.
        keep: "components", the default, stores each task's. "weights" stores the merged update,
            and separates and restores the tasks from it, as the paper does; then order matters.
    """

    def __init__(
        self,
        base_state_dict: Mapping[str, Tensor],
        *,
        folder: str | Path | None = None,
        rank: int | None = None,
        average: str | None = None,
        keep: Keep | None = None,
        progress: bool = False,
    ) -> None:
        self._base, self._progress = _tensors("base_state_dict", base_state_dict), progress
        if lora_of(self._base):
            raise ValueError("base_state_dict must be a whole model, got an adapter")
        if keep not in (None, *get_args(Keep)):
            raise ValueError(f"keep must be components or weights, got {keep!r}")
        try:
            re.compile(average or "")
        except re.error as error:
            raise ValueError(
                f"average must be a regular expression, got {average!r}: {error}"
            ) from None
        self._shapes = dict(sorted(shapes_of(self._base).items()))
        given = {
            "rank": None if rank is None else check_integer("rank", rank, 1),
            "average": average,
            "keep": keep,
        }
        self._given = {name: value for name, value in given.items() if value is not None}
        self._digest = self._digest_of_base()
        self._store = Store(None if folder is None else Path(folder))
        self._record()

    @property
    def tasks(self) -> list[str]:
        """Their names, in the order of arrival."""
        return list(self._store.record.get("tasks", []))

    def add(self, name: str, state_dict: Mapping[str, Tensor], *, check_base: bool = True) -> None:
        """Adds a fine-tuned model's tensors, or a `Checkpoint` of a model or a LoRA adapter.

        Another base, another vocabulary or a repeated task raises ValueError, and changes nothing.
        Without `check_base`, a model may lie far from the base, and an adapter may name another.
        """
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"name must be text, got {name!r}")
        tensors = _tensors("state_dict", state_dict)
        with self._store.locked(), torch.no_grad():
            record = self._record()
            try:
                if name in record["tasks"]:
                    raise ValueError("a task of that name was added before")
                if self._digest_of_base() != self._digest:
                    raise ValueError("base_state_dict has changed since; give the merger a copy")
                task = Task(self._base, tensors, check_base=check_base)
                record["tasks"] = [*record["tasks"], name]
                self._store.replace(record, self._with(task, record))
            except ValueError as error:
                raise ValueError(f"{name!r} cannot be added: {error}") from None

    def merged(
        self, *, scale: float = 1.0, refine_steps: int = 0, refine_rate: float = 1e-5
    ) -> dict[str, Tensor]:
        """A new state dict, with the base's types and devices.

        Args:
            scale: Of the merged update.
            refine_steps: Of the data-free refinement, which replaces the orthogonalisation. The
                paper takes 400. It does not change the state.
        """
        with self._store.locked():
            return dict(self._merged(scale, refine_steps, refine_rate))

    def save_model(
        self,
        folder: str | Path,
        *,
        scale: float = 1.0,
        refine_steps: int = 0,
        refine_rate: float = 1e-5,
    ) -> None:
        """Streams `merged` to a new or empty folder, with a `Checkpoint`'s other files."""
        with self._store.locked():
            save_model(Path(folder), self._base, self._merged(scale, refine_steps, refine_rate))

    def _digest_of_base(self) -> str:
        return weights_digest(self._base[key] for key in self._shapes)

    def _record(self) -> dict[str, Any]:
        source = self._base.source if isinstance(self._base, Checkpoint) else None
        new: dict[str, Any] = {"base": source, "digest": self._digest, "tasks": []}
        record = _DEFAULTS | self._given | new | self._store.record
        if record["digest"] != self._digest:
            raise ValueError(
                f"this merge has another base: it began with {record['base'] or 'other weights'}"
            )
        for name, value in self._given.items():
            if record[name] != value:
                raise ValueError(
                    f"{name} must be {record[name]!r}, with which this merge began, got {value!r}"
                )
        return record | {"base": source or record["base"]}

    def _keys(self, description: str) -> Iterator[str]:
        count = len(self._shapes)
        return iter(
            track(self._shapes, description, total=count, unit="tensor", progress=self._progress)
        )

    def _rank(self, key: str, record: dict[str, Any]) -> int:
        """0 for a tensor that is averaged."""
        shape = self._shapes[key]
        if len(shape) != 2 or min(shape) < 2 or re.search(record["average"], key):
            return 0
        return min(*shape, record["rank"] or shape[0])

    def _with(self, task: Task, record: dict[str, Any]) -> Items:
        """The next state. It raises, if need be, before its last item."""
        old = self._store.tensors
        for key in self._keys(f"Adding {record['tasks'][-1]}"):
            if rank := self._rank(key, record):
                parts = self._parts(key)
                if change := task.change(key):
                    parts = self._joined(key, parts, change, rank, record)
                yield from ((f"{key}/{part}", tensor) for part, tensor in parts.items())
                continue
            for name, rows in self._blocks(key):
                if change := task.change(key, rows):
                    yield name, change.whole().add_(old.get(name, 0))
                elif name in old:
                    yield name, old[name]
        task.require_near_base()
        if not task.has_changes:
            raise ValueError("it equals the base")
        sketches = list(old.get("sketches", ()))
        for name, sketch in zip(record["tasks"], sketches, strict=False):
            if task.sketch.repeats(sketch):
                raise ValueError(f"it repeats the task {name!r}")
        yield "sketches", torch.stack([*sketches, task.sketch.values])

    def _blocks(self, key: str) -> list[tuple[str, slice | None]]:
        """An averaged tensor's stored names and rows. Embeddings are too large to widen whole."""
        shape = self._shapes[key]
        if math.prod(shape) <= _BLOCK_ENTRIES:
            return [(f"{key}/sum", None)]
        step = max(1, _BLOCK_ENTRIES // math.prod(shape[1:]))
        starts = range(0, shape[0], step)
        return [(f"{key}/sum/{k}", slice(k, min(k + step, shape[0]))) for k in starts]

    def _parts(self, key: str) -> dict[str, Tensor]:
        names, stored = ("update", "owners", *Components._fields), self._store.tensors
        return {part: stored[f"{key}/{part}"] for part in names if f"{key}/{part}" in stored}

    def _joined(
        self, key: str, parts: dict[str, Tensor], change: Change, rank: int, record: dict[str, Any]
    ) -> dict[str, Tensor]:
        tasks = _by_task(parts)
        if len(tasks) >= rank:
            raise ValueError(
                f"{key} has rank {rank}, so no more tasks can share it; begin anew, with "
                "it in average"
            )
        most = -(-rank // (len(tasks) + 1))
        if not len((new := change.components(most)).values):
            return parts
        tasks[len(record["tasks"]) - 1] = new
        if record["keep"] == "weights":
            try:
                return _restoration.flush(allocate(list(tasks.values()), rank))
            except ValueError as error:
                raise ValueError(f"{key} needs keep='components': {error}") from None
        # Rounding the share up keeps every component that could later win a spare place.
        kept = {owner: task.at(slice(most)).to(torch.float32) for owner, task in tasks.items()}
        owners = torch.tensor([owner for owner, task in kept.items() for _ in task.values])
        return Components.stacked(list(kept.values()))._asdict() | {"owners": owners}

    def _merged(self, scale: float, refine_steps: int, refine_rate: float) -> Items:
        scale, record = check_number("scale", scale, "(-inf, inf)"), self._record()
        steps = check_integer("refine_steps", refine_steps, 0)
        rate = check_number("refine_rate", refine_rate, "(0, inf)")
        for key in self._keys("Merging"):
            merged = self._base[key].detach().clone()
            # Scaling a batch norm's statistics could make a variance negative.
            factor = 1 if re.search(r"running_(mean|var)$", key) else scale
            for rows, update in self._updates(key, record, steps, rate):
                merged[rows or ...] = (
                    (factor * update)
                    .add_(rows_of(self._base, key, rows))
                    .to(merged.dtype)
                    .to(merged.device)
                )
            yield key, merged

    def _updates(
        self, key: str, record: dict[str, Any], steps: int, rate: float
    ) -> Iterator[tuple[slice | None, Tensor]]:
        names, stored, parts = record["tasks"], self._store.tensors, self._parts(key)
        if not parts:
            blocks = self._blocks(key)
            yield from ((rows, stored[k] / len(names)) for k, rows in blocks if k in stored)
        elif "update" in parts and not steps:
            yield None, orthogonalised(_restoration.restore(parts))
        else:
            by_name = sorted(_by_task(parts).items(), key=lambda item: names[item[0] % len(names)])
            tasks = allocate([t.to(torch.float64) for _, t in by_name], self._rank(key, record))
            if not steps:
                yield None, orthogonalised(Components.stacked(tasks))
            elif is_stored_transposed(self._base, key):
                yield None, refined([Components(*task[::-1]) for task in tasks], steps, rate).T
            else:
                yield None, refined(tasks, steps, rate)


def _by_task(parts: dict[str, Tensor]) -> dict[int, Components]:
    """By their numbers. Tasks restored from weights have lost theirs, and get negative ones."""
    if "update" in parts:
        return {
            ~k: task for k, task in enumerate(_restoration.separate(_restoration.restore(parts)))
        }
    if not parts:
        return {}
    components = Components(*(parts[name] for name in Components._fields))
    return {
        owner: components.at(parts["owners"] == owner)
        for owner in parts["owners"].unique().tolist()
    }


def _tensors(name: str, value: Any) -> Mapping[str, Tensor]:
    if not isinstance(value, Mapping) or not shapes_of(value):
        raise TypeError(f"{name} must map names to tensors, got {type(value).__name__}")
    return value
