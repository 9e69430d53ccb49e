"""`stanchion unlearn`: from files to a model that plain transformers loads."""

import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch

from stanchion._options import DeviceMap
from stanchion.common.files.checkpoints import read_states, save_states
from stanchion.common.files.dialogues import read_dialogues
from stanchion.common.files.folder import new_folder, require_empty
from stanchion.common.files.locks import write_lock
from stanchion.common.files.stored import digest, load_state
from stanchion.common.lm.fingerprints import fingerprint
from stanchion.common.lm.loading import Model, decoder_blocks, linear_maps
from stanchion.common.lm.saving import load_whole, narrower_type, save_model
from stanchion.common.training import seeded
from stanchion.repair.unlearning._language import Run
from stanchion.repair.unlearning._loops import adam
from stanchion.repair.unlearning._step import Unlearner
from stanchion.repair.unlearning._texts import Item, Row, Texts

_KIND, _FORMAT_VERSION = "unlearning checkpoint", 1
_SECONDS_BETWEEN_SAVES = 120
_ROUNDS = 4  # each of which rounding may partly undo
_KEPT_ROWS_ASKED = 50


@dataclass(frozen=True)
class Reply:
    """What the model writes for a row, and whether that gives the row's answer away."""

    prompt: str
    answer: str
    before: str
    after: str
    said_before: bool
    said_after: bool


@dataclass(frozen=True)
class Report:
    """`kept` is of up to 50 rows, spread over the retain file. `after` is the saved model's."""

    forgotten: list[Reply]
    kept: list[Reply]


def unlearn_files(
    model: str | Path,
    forget: str | Path,
    retain: str | Path,
    output: str | Path,
    *,
    unseen: str | Path | None = None,
    lora: bool = False,
    growth: float = 0.1,
    batch_size: int = 4,
    max_steps: int = 1000,
    seed: int = 0,
    device: str | None = None,
    device_map: DeviceMap = None,
    progress: bool = False,
) -> Report:
    """`unlearn_language_model` from files, into a new folder in the checkpoint's own type.

    Nothing is written there unless the saved model says none of the rows. A stopped run goes on
    from a hidden checkpoint beside the folder.

    Args:
        forget, retain, unseen: Tables of `question` and `answer`, `messages` or `text`; or plain
            text, with a document on each line.
        lora: Trains a small adapter, which takes less memory, and merges it.
    """
    paths = {"forget": forget, "retain": retain, "unseen": unseen}
    items: dict[str, Any] = {name: path and _items(name, path) for name, path in paths.items()}
    require_empty(output := Path(output))
    placement: dict[str, Any] = {"device": device, "device_map": device_map}
    loaded, tokenizer = load_whole(model, **placement)
    if getattr(loaded, "peft_config", None):
        raise ValueError(f"{model} is an adapter; merge it into its base model first")
    run, dtype = Run(Texts(loaded, tokenizer), **items), narrower_type(model, loaded)
    asked = run.gone + run.texts.with_words(run.kept[:: -(-len(run.kept) // _KEPT_ROWS_ASKED)], [])
    before = run.texts.replies(asked)
    identity = digest([fingerprint(loaded), items, lora, growth, batch_size, seed])
    place = output.resolve().with_name(f".{output.resolve().name}.checkpoint")
    with write_lock(output), new_folder(output) as draft:
        for number in range(_ROUNDS):
            adapted = _adapted(loaded, seed) if lora else None
            optimizer = adam(loaded, 3e-4 if lora else 1e-5)
            if not number:
                run.on_step = _Checkpoint(place, identity, optimizer).save_now_and_then
            run.go(
                Unlearner(loaded, optimizer, growth=growth), batch_size, max_steps, seed, progress
            )
            run.on_step = lambda: None
            if adapted is not None:
                adapted.merge_and_unload()
            _round(loaded, dtype, seed + number)
            save_model(loaded, tokenizer, draft, dtype)
            after = Texts(*load_whole(draft, dtype=dtype, **placement)).replies(asked)
            replies = [*map(_reply, asked, before, after)]
            if not (said := [each for each in replies[: len(run.gone)] if each.said_after]):
                break
            run.stop += 1
        else:
            raise RuntimeError(f"once it is saved, the model still says {said[0].answer[:60]!r}")
    place.unlink(missing_ok=True)
    return Report(replies[: len(run.gone)], replies[len(run.gone) :])


def _items(name: str, path: str | Path) -> list[Item]:
    rows = read_dialogues(name, path)
    for row in rows:
        if row.answer is None and not row.is_text:
            raise ValueError(f"{path}: there is no answer to {str(row.prompt)[:80]!r}")
    return [row.prompt if row.is_text else (row.prompt, str(row.answer)) for row in rows]


def _reply(row: Row, before: str, after: str) -> Reply:
    return Reply(row.asked, row.answer, before, after, *map(row.is_said_by, (before, after)))


def _adapted(model: Model, seed: int) -> Any:
    """In place, on the linear maps of its layers."""
    own = {*linear_maps(decoder_blocks(model)).values()}
    names = [re.escape(name) for name, module in model.named_modules() if module in own]
    is_transposed = not any(isinstance(each, torch.nn.Linear) for each in own)
    config = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="|".join(names), fan_in_fan_out=is_transposed
    )
    with seeded(seed):
        return peft.get_peft_model(model, config)


@torch.no_grad()
def _round(model: Model, dtype: str | None, seed: int) -> None:
    """Up or down by chance, since most changes are below a step and would all be rounded away."""
    with seeded(seed):
        for weight in model.parameters() if dtype else ():
            near = weight.to(getattr(torch, str(dtype)))
            far = near.nextafter(torch.where(weight > near, torch.inf, -torch.inf).to(near))
            chance = (weight - near) / (far.to(weight) - near)
            weight.copy_(torch.where(torch.rand_like(weight) < chance, far, near))


class _Checkpoint:
    """The trained weights and the optimiser. One of this very run is resumed at once."""

    def __init__(self, path: Path, identity: str, optimizer: torch.optim.Optimizer) -> None:
        self._path, self._identity, self._saved = path, identity, time.monotonic()
        trained = [weight for weight in optimizer.param_groups[0]["params"] if weight.requires_grad]
        self._parts: dict[str, Any] = {
            "weights": torch.nn.ParameterList(trained),
            "adam": optimizer,
        }
        if path.exists():
            details, _ = load_state(path, _KIND, _FORMAT_VERSION, with_arrays=False)
            if details["identity"] == identity:
                for part, state in zip(
                    self._parts.values(), read_states(path, details), strict=True
                ):
                    part.load_state_dict(state)

    def save_now_and_then(self) -> None:
        if time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:
            details = {"identity": self._identity}
            save_states(self._path, _KIND, _FORMAT_VERSION, details, self._parts)
            self._saved = time.monotonic()
