"""The continual merger, which works through the base's tensors one at a time."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from stanchion._options import check_choice, check_integer, check_number
from stanchion.common.files.fields import Row
from stanchion.common.files.folder import new_folder
from stanchion.common.lm.fingerprints import weights_digest
from stanchion.common.lm.loading import choose_device, load_model
from stanchion.common.progress import track
from stanchion.repair.merging import _validation
from stanchion.repair.merging._base import Base
from stanchion.repair.merging._checkpoints import Checkpoint, lora_of, shapes_of, write_model
from stanchion.repair.merging._plan import Plan
from stanchion.repair.merging._rules import DENSITIES, Method
from stanchion.repair.merging._settings import agreed, own_settings, sizes, write_settings
from stanchion.repair.merging._store import Store
from stanchion.repair.merging._tasks import Task
from stanchion.repair.merging._vocabulary import with_tails

Keep = Literal["components", "weights"]
Items = Iterator[tuple[str, Tensor]]

_DEFAULTS: dict[str, Any] = {
    "rank": None,
    "average": r"embed|predictions\.decoder|"
    r"\b(wte|wpe|shared|lm_head|classifier|score|relative_attention_bias)\b",
    "keep": "components",
    "method": "gs3r",
    "details": {},  # by task
    "is_untied": False,
}
_ONLY_FOR = {
    "density": [*DENSITIES],
    "rank": ["gs3r"],
    "keep": ["gs3r"],
    "average": ["gs3r", "iso-c"],
}


class ContinualMerger:
    """Merges fine-tuned copies of one base, in any order, without keeping them (GS3R).

    Args:
        base_state_dict: The base's tensors, or a `Checkpoint`. They must not change meanwhile.
        folder: Keeps the state on disk, and goes on from what is there. The other options are
            then those with which it began. With checkpoints, memory is that of a few tensors.
        method: "gs3r", the default; or "sum", "mean", "ties", "dare" or "iso-c".
        density: The share of a task's entries that "ties" or "dare" keeps; by default 0.2 or 0.5.
        device: For the decompositions; by default the best.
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
        method: Method | None = None,
        density: float | None = None,
        device: str | None = None,
        rank: int | None = None,
        average: str | None = None,
        keep: Keep | None = None,
        progress: bool = False,
    ) -> None:
        if lora_of(_tensors("base_state_dict", base_state_dict)):
            raise ValueError("base_state_dict must be a whole model, got an adapter")
        self._base, self._progress, self._folder = Base(base_state_dict), progress, folder
        place = choose_device(device)
        self._device = torch.device("cpu") if place.type == "mps" else place  # it lacks float64
        if keep not in (None, *get_args(Keep)):
            raise ValueError(f"keep must be components or weights, got {keep!r}")
        try:
            re.compile(average or "")
        except re.error as error:
            raise ValueError(
                f"average must be a regular expression, got {average!r}: {error}"
            ) from None
        check_choice("method", method or "gs3r", Method)
        given = {
            "method": method,
            "density": None if density is None else check_number("density", density, "(0, 1]"),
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

    def add(
        self,
        name: str,
        state_dict: Mapping[str, Tensor],
        *,
        weight: float = 1.0,
        check_base: bool = True,
        drop_heads: bool = False,
    ) -> None:
        """Adds a fine-tuned model's tensors, or a `Checkpoint` of a model or a LoRA adapter.

        Another base, another vocabulary or a repeated task raises ValueError, and changes nothing.

        Args:
            weight: Multiplies its change. "mean" and "ties" divide by the sum of the weights.
            check_base: Without it, a model may lie far from the base, and an adapter name another.
            drop_heads: Leaves out a head that the base lacks, where it would be refused.
        """
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"name must be text, got {name!r}")
        tensors, base = _tensors("state_dict", state_dict), self._base.tensors
        with self._store.locked(), torch.no_grad():
            record = self._record()
            try:
                weight = _checked_weight("weight", weight, record["method"])
                if name in record["tasks"]:
                    raise ValueError("a task of that name was added before")
                if not isinstance(base, Checkpoint) and self._digest_of_base() != self._digest:
                    raise ValueError("base_state_dict has changed since; give the merger a copy")
                task = Task(self._base, tensors, check_base=check_base, drop_heads=drop_heads)
                if task.unties and (len(self._base.tied) > 1 or not self._base.architecture):
                    raise ValueError(
                        f"it parts {' from '.join(next(iter(self._base.tied.items())))}, which "
                        "takes a base that is a Checkpoint, and has no other tied tensors"
                    )
                own = {"weight": weight, "tokens": task.tokens}
                own["settings"] = own_settings(tensors, base, task.tokens)
                if isinstance(tensors, Checkpoint):
                    own |= {"source": tensors.source, "digest": tensors._digest}
                follows = self._base.implied if task.unties and not record["is_untied"] else {}
                record |= {
                    "tasks": [*record["tasks"], name],
                    "details": record["details"] | {name: own},
                    "is_untied": record["is_untied"] or task.unties,
                }
                self._store.replace(record, self._with(task, record, follows))
            except ValueError as error:
                raise ValueError(f"{name!r} cannot be added: {error}") from None

    def holds(self, name: str, checkpoint: Checkpoint, *, weight: float = 1.0) -> bool:
        """Whether these very files were added, under this name and with this weight."""
        own = self._store.record.get("details", {}).get(name, {})
        return bool(own.get("weight") == weight and own.get("digest") == checkpoint._digest)

    def merged(
        self, *, scale: float = 1.0, refine_steps: int = 0, refine_rate: float = 1e-5
    ) -> dict[str, Tensor]:
        """A new state dict, with the base's types and devices.

        Args:
            scale: Of the merged update.
            refine_steps: Of the data-free refinement, which replaces the orthogonalisation. The
                paper takes 400. It did harm in our runs, and does not change the state.
        """
        with self._store.locked():
            return dict(self._merged(self._record(), scale, refine_steps, refine_rate))

    def save_model(
        self,
        folder: str | Path,
        *,
        scale: float = 1.0,
        settings_from: str | None = None,
        refine_steps: int = 0,
        refine_rate: float = 1e-5,
    ) -> None:
        """Streams `merged` to a new or empty folder, with the tasks' settings and tokens.

        Args:
            settings_from: The task whose template, stopping and configuration win where the tasks
                disagree. Without it, that is refused.
        """
        with self._store.locked():
            record, base = self._record(), self._base.tensors
            if settings_from not in (None, *record["tasks"]):
                raise ValueError(
                    f"settings_from must be one of {', '.join(record['tasks'])}, "
                    f"got {settings_from!r}"
                )
            details = record["details"]
            tasks = {
                k: own["settings"] for k, own in details.items() if own["settings"] is not None
            }
            changes = agreed(base, tasks, settings_from) if isinstance(base, Checkpoint) else {}
            with new_folder(Path(folder)) as draft:
                write_model(draft, base, self._merged(record, scale, refine_steps, refine_rate))
                if isinstance(base, Checkpoint):
                    changes |= sizes(base, Checkpoint(draft), is_untied=record["is_untied"])
                    write_settings(
                        draft, base, changes, [own["tokens"] for own in details.values()]
                    )

    def validate(
        self,
        rows: str | Path | Iterable[Row],
        *,
        scale: float | None = None,
        settings_from: str | None = None,
        refine_steps: int = 0,
    ) -> _validation.Validation:
        """Each task's loss under its own model, the base and the merge, for a causal model.

        Args:
            rows: A table of `task`, with `question` and `answer`, `messages` or `text`.
            scale: By default the best is found.
        """
        texts, base = _validation.read_texts(rows, self.tasks), self._base.tensors
        if not isinstance(base, Checkpoint):
            raise ValueError("base_state_dict must be a Checkpoint, from which a model can be run")
        beside = None if self._folder is None else Path(self._folder).resolve().parent
        with tempfile.TemporaryDirectory(prefix=".stanchion-", dir=beside) as spare:

            def saved_at(scale: float) -> Path:
                options: dict[str, Any] = {"settings_from": settings_from, "scale": scale}
                folder = Path(spare, str(scale))
                self.save_model(folder, refine_steps=refine_steps if scale else 0, **options)
                return folder

            found = _validation.validate(texts, saved_at, scale, str(self._device))
            for name, losses in found.tasks.items():
                with tempfile.TemporaryDirectory(dir=spare) as folder:
                    if (model := self._own_model(name, Path(folder))) is not None:
                        loaded = load_model(model, device=self._device)
                        own = _validation.loss_of(*loaded, texts[name])
                        found.tasks[name] = _validation.Losses(own, losses.base, losses.merged)
        return found

    def _own_model(self, name: str, spare: Path) -> Path | None:
        """Merged alone, which also gives an adapter its tokens and a bare file its settings."""
        own = self._store.record.get("details", {}).get(name, {})
        with suppress(ValueError, OSError):
            if "source" in own and (task := Checkpoint(own["source"]))._digest == own["digest"]:
                alone = ContinualMerger(self._base.tensors, folder=spare / "state", method="sum")
                alone.add(name, task, check_base=False, drop_heads=True)
                alone.save_model(spare / "model")
                return spare / "model"
        return None

    def _digest_of_base(self) -> str:
        return weights_digest(self._base.tensors[key] for key in self._base.stored)

    def _record(self) -> dict[str, Any]:
        base, stored = self._base.tensors, self._store.record
        source = base.source if isinstance(base, Checkpoint) else None
        new: dict[str, Any] = {"base": source, "digest": self._digest, "tasks": []}
        record: dict[str, Any] = _DEFAULTS | (stored or self._given | new)
        record.setdefault("density", DENSITIES.get(str(record["method"])))
        if record["digest"] != self._digest:
            raise ValueError(
                f"this merge has another base: it began with {record['base'] or 'other weights'}"
            )
        for name, methods in _ONLY_FOR.items():
            if name in self._given and record["method"] not in methods:
                raise ValueError(f"{name} is for {' and '.join(methods)}, not {record['method']}")
        for name, value in self._given.items():
            if record[name] != value:
                raise ValueError(
                    f"{name} must be {record[name]!r}, with which this merge began, got {value!r}"
                )
        return record | {"base": source or record["base"]}

    def _keys(self, record: dict[str, Any], description: str) -> Iterator[str]:
        keys = self._base.shapes if record["is_untied"] else self._base.stored
        return iter(
            track(keys, description, total=len(keys), unit="tensor", progress=self._progress)
        )

    def _with(self, task: Task, record: dict[str, Any], follows: Mapping[str, str]) -> Items:
        """The next state. It raises, if need be, before its last item."""
        old, count = self._store.tensors, len(record["tasks"]) - 1
        plan = Plan(self._base, record, old, self._device, follows)
        for key in self._keys(record, f"Adding {record['tasks'][-1]}"):
            for index, rule, parts in plan.pieces(key):
                joined = (
                    rule.joined(parts, change) if (change := task.change(key, index)) else parts
                )
                yield from ((rule.piece + suffix, part) for suffix, part in joined.items())
            for k in range(count):
                if (name := f"{follows.get(key, key)}/tail/{k}") in old:
                    yield f"{key}/tail/{k}", old[name]
            if (tail := task.tail(key)) is not None:
                yield f"{key}/tail/{count}", tail
        task.require_near_base()
        if not task.has_changes:
            raise ValueError("it equals the base")
        sketches = list(old.get("sketches", ()))
        for name, sketch in zip(record["tasks"], sketches, strict=False):
            is_alike = record["details"].get(name, {}).get("tokens", []) == task.tokens
            if is_alike and task.sketch.repeats(sketch):
                raise ValueError(f"it repeats the task {name!r}")
        yield "sketches", torch.stack([*sketches, task.sketch.values])

    def _merged(
        self, record: dict[str, Any], scale: float, refine_steps: int, refine_rate: float
    ) -> Items:
        scale, base, stored = (
            check_number("scale", scale, "(-inf, inf)"),
            self._base,
            self._store.tensors,
        )
        steps = check_integer("refine_steps", refine_steps, 0)
        if steps and record["method"] != "gs3r":
            raise ValueError(f"refine_steps is for gs3r, not {record['method']}")
        rate = check_number("refine_rate", refine_rate, "(0, inf)")
        plan = Plan(base, record, stored, self._device, refinement=(steps, rate))
        for key in self._keys(record, "Merging"):
            merged = base.tensors[base.implied.get(key, key)].detach().clone()
            # Scaling a batch norm's statistics could make a variance negative.
            factor = 1 if re.search(r"running_(mean|var)$", key) else scale
            for index, rule, parts in plan.pieces(key) if factor else ():
                if parts:
                    place = merged if index is None else merged[index]
                    place.copy_(torch.add(place, rule.update(parts).to(place.device), alpha=factor))
            tails = [
                (record["details"][name]["tokens"], stored[f"{key}/tail/{k}"])
                for k, name in sorted(enumerate(record["tasks"]), key=lambda pair: pair[1])
                if f"{key}/tail/{k}" in stored
            ]
            yield key, with_tails(merged, base.token_count or 0, tails) if tails else merged


def _checked_weight(name: str, weight: float, method: str) -> float:
    """A negative one takes a task's change away, which an average cannot."""
    weight = check_number(name, weight, "(0, inf)" if method in ("mean", "ties") else "(-inf, inf)")
    if not weight:
        raise ValueError(f"{name} must not be 0; leave the task out")
    return weight


def _tensors(name: str, value: Any) -> Mapping[str, Tensor]:
    if not isinstance(value, Mapping) or not shapes_of(value):
        raise TypeError(f"{name} must map names to tensors, got {type(value).__name__}")
    return value
