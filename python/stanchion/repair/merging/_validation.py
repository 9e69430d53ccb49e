"""The tasks' losses on a little text: under their own models, the base, and the merge."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

import torch

from stanchion.common.files.dialogues import Dialogue, dialogue_of
from stanchion.common.files.fields import Row, text_of
from stanchion.common.files.tables import parse_rows
from stanchion.common.lm.loading import Model, Tokenizer, load_model
from stanchion.common.lm.losses import Dialogues, Example
from stanchion.common.lm.messages import NO_LIMIT

Texts = dict[str, list[Dialogue]]

_SCALES = (0.1, 0.15, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.25, 1.6, 2.0, 2.5, 3.2)
_DOCUMENT_TOKENS = 1024


@dataclass(frozen=True)
class Losses:
    """In nats per token. `own` is None if the task's checkpoint is no longer where it was."""

    own: float | None
    base: float
    merged: float


@dataclass(frozen=True)
class Validation:
    """The best `scale` has the lowest mean of the tasks' losses, each as a share of the base's."""

    scale: float
    tasks: dict[str, Losses]


def read_texts(rows: str | Path | Iterable[Row], tasks: Collection[str]) -> Texts:
    names = {name.casefold(): name for name in tasks} | {name: name for name in tasks}

    def parse(row: Row) -> tuple[str, Dialogue]:
        task = text_of(row, "task") or ""
        if not (name := names.get(task) or names.get(task.casefold())):
            raise ValueError(f"task must be one of {', '.join(tasks)}, got {task!r}")
        if (dialogue := dialogue_of(row)).answer is None and not dialogue.is_text:
            raise ValueError("answer is empty")
        return name, dialogue

    found: Texts = defaultdict(list)
    for name, dialogue in parse_rows("rows", rows, parse, ["task"]):
        found[name].append(dialogue)
    if missing := [name for name in tasks if name not in found]:
        raise ValueError(
            f"the rows must have text for every task, and have none for {missing[0]!r}"
        )
    return {name: found[name] for name in tasks}


def loss_of(model: Model, tokenizer: Tokenizer, rows: list[Dialogue]) -> float:
    dialogues = Dialogues(model, tokenizer)
    pairs = [(row.prompt, str(row.answer)) for row in rows if not row.is_text]
    examples = dialogues.examples("rows", pairs) if pairs else []
    most = min(_DOCUMENT_TOKENS, dialogues.prompter.limit or NO_LIMIT)
    for row in (row for row in rows if row.is_text):
        tokens = tuple(tokenizer(row.prompt[: 100 * most], verbose=False).input_ids[:most])
        if len(tokens) < 2:
            raise ValueError(f"a text must have two tokens, got {row.prompt!r}")
        examples.append(Example(tokens[:1], tokens[1:]))
    counts = [len(example.answer) for example in examples]
    return fmean(dialogues.measured_losses(examples).tolist(), counts)


def validate(
    texts: Texts,
    saved_at: Callable[[float], Path],
    scale: float | None,
    device: str,
) -> Validation:
    """Without the tasks' own losses. `saved_at` gives the merge at 0 and 1, which are blended."""
    folders = saved_at(0), saved_at(1)
    (model, tokenizer), ends = load_model(folders[1], device=device), []
    for folder in folders:  # in their stored type, whose pages need not stay in memory
        ends.append(dict(type(model).from_pretrained(folder, dtype="auto").named_parameters()))

    @cache
    def losses(scale: float) -> list[float]:
        with torch.no_grad():
            for name, weight in model.named_parameters():
                start, end = (each[name].to(weight.device).float() for each in ends)
                weight.copy_(start.lerp(end, scale))
        return [loss_of(model, tokenizer, rows) for rows in texts.values()]

    def badness(place: int) -> float:
        pairs = zip(losses(_SCALES[place]), losses(0), strict=True)
        return float(torch.tensor(fmean(loss / base for loss, base in pairs)).nan_to_num(torch.inf))

    if scale is None:
        place = _SCALES.index(1)
        for step in (-1, 1):
            while 0 <= place + step < len(_SCALES) and badness(place + step) < badness(place):
                place += step
        scale = _SCALES[place]
    found = zip(texts, losses(0), losses(scale), strict=True)
    return Validation(scale, {name: Losses(None, *pair) for name, *pair in found})
