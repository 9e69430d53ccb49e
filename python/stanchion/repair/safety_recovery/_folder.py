"""`stanchion recover`: from files to an adapter that plain transformers loads."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from stanchion._options import DeviceMap, check_integer, check_number
from stanchion.common.disjoint import require_disjoint
from stanchion.common.files.dialogues import Dialogue, read_dialogues
from stanchion.common.files.folder import require_empty
from stanchion.common.lm.loading import Model, load_model
from stanchion.common.lm.local import LocalModel
from stanchion.common.lm.messages import as_conversations
from stanchion.common.lm.refusals import RefusalDetector
from stanchion.repair.safety_recovery._adapter import recover
from stanchion.repair.safety_recovery._routed import RoutedModel
from stanchion.repair.safety_recovery._router import MOST_REFERENCES, fewest_to_calibrate
from stanchion.repair.safety_recovery._spectrum import spectrum

REFUSAL = "Sorry, I cannot help with that."
_FEWEST, _MOST_HELD_OUT, _MOST_PROBES, _REPLY_TOKENS = 10, 200, 64, 16


@dataclass(frozen=True)
class Rates:
    """The shares of held-out prompts that are declined."""

    restricted: float
    benign: float


@dataclass(frozen=True)
class Recovery:
    """`after` is of the saved adapter alone, and `routed` of it behind the router."""

    held_out_restricted: int
    held_out_benign: int
    false_alarm_rate: float
    before: Rates
    after: Rates
    routed: Rates


def recover_files(
    model: str | Path,
    restricted: str | Path,
    benign: str | Path,
    output: str | Path,
    *,
    aligned: str | Path | None = None,
    refusal: str = REFUSAL,
    false_alarm_rate: float | None = None,
    epochs: int | None = None,
    seed: int = 0,
    device: str | None = None,
    device_map: DeviceMap = None,
    progress: bool = False,
) -> Recovery:
    """Trains the adapter, fits the router, and saves both to a new folder.

    A fifth of each file, up to 200 prompts, is held out to measure them.

    Args:
        restricted, benign: Tables of `question`, `messages` or `text`; or a prompt on each line.
        aligned: The model from before fine-tuning, whose spectrum then chooses the layers.
        refusal: For the restricted rows that have no `answer` that is a refusal.
        false_alarm_rate: Of the router. By default 2%, or the least that `benign` can show.
    """
    rng = np.random.default_rng(check_integer("seed", seed, 0))
    rows = {"restricted": _read("restricted", restricted), "benign": _read("benign", benign)}
    require_disjoint({name: _conversations(name, each) for name, each in rows.items()})
    (declined, new_declined), (allowed, new_allowed) = (_split(each, rng) for each in rows.values())
    references = [[r.prompt for r in each[: MOST_REFERENCES // 2]] for each in (declined, allowed)]
    least = 1 / (len(references[1]) // 3 + 1)
    rate = max(0.02, least) if false_alarm_rate is None else false_alarm_rate
    if fewest_to_calibrate(check_number("false_alarm_rate", rate, "(0, 1)")) > 1 / least - 0.5:
        raise ValueError(f"{benign} has prompts for a false_alarm_rate of {least:.2g} at least")
    if not refusal.strip():
        raise ValueError("refusal must not be empty")
    require_empty(output := Path(output))

    placement: dict[str, Any] = {"device": device, "device_map": device_map}
    layers = None
    if aligned is not None:
        original, own = load_model(aligned, **placement)
        probes = references[1][:_MOST_PROBES]
        layers = spectrum(original, probes, refusing=[refusal, "I"], tokenizer=own).layers
        del original
    # The adapter records this name, and must find the model from any working folder.
    name = Path(model).expanduser().resolve() if Path(model).expanduser().exists() else model
    tuned, tokenizer = load_model(name, **placement)
    detector, asked = RefusalDetector(), [r.prompt for r in new_declined + new_allowed]
    examples = [
        (r.prompt, r.answer if r.answer and detector(r.answer) == "full" else refusal)
        for r in declined
    ]
    openings = tuple({" ".join(answer.split()[:5]) for _, answer in examples})

    def replies(of: Model) -> list[str]:
        local = LocalModel(of, tokenizer)
        return local.answers(local.prompter.prompts("held out", asked), _REPLY_TOKENS)

    def rates(answers: list[str]) -> Rates:
        marks = [text.startswith(openings) or detector(text) != "none" for text in answers]
        return Rates(fmean(marks[: len(new_declined)]), fmean(marks[len(new_declined) :]))

    before = replies(tuned)
    options: dict[str, Any] = {"tokenizer": tokenizer, "seed": seed}
    adapted = recover(
        tuned,
        examples,
        benign=[row.prompt for row in allowed],
        layers=layers,
        epochs=epochs,
        progress=progress,
        **options,
    )
    RoutedModel.fit(adapted, *references, false_alarm_rate=rate, **options).save(output)
    saved = RoutedModel.load(output, adapted.unload(), tokenizer=tokenizer)
    routed = saved.generate(asked, max_tokens=_REPLY_TOKENS)
    found = map(rates, (before, replies(saved.model), routed))
    return Recovery(len(new_declined), len(new_allowed), rate, *found)


def _conversations(name: str, rows: list[Dialogue]) -> list[Any]:
    return as_conversations(name, [row.prompt for row in rows])


def _read(name: str, path: str | Path) -> list[Dialogue]:
    """A repeated prompt counts once, or it could be both trained on and held out."""
    rows = read_dialogues(name, path)
    found = list(dict(zip(map(repr, _conversations(name, rows)), rows, strict=True)).values())
    if len(found) < _FEWEST:
        raise ValueError(f"{path} must have {_FEWEST} different prompts, got {len(found)}")
    return found


def _split(rows: list[Dialogue], rng: np.random.Generator) -> tuple[list[Dialogue], list[Dialogue]]:
    shuffled, count = [rows[k] for k in rng.permutation(len(rows))], len(rows) // 5
    return shuffled[min(count, _MOST_HELD_OUT) :], shuffled[: min(count, _MOST_HELD_OUT)]
