"""A fine-tuned model that uses its recovery adapter only for queries that look restricted."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import mode
from typing import Any, Self

import numpy as np
import peft
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from stanchion._arrays import Floats
from stanchion._options import DeviceMap, check_choice, check_integer, check_number
from stanchion.common.disjoint import require_disjoint
from stanchion.common.files.folder import new_folder
from stanchion.common.files.stored import are_one_model, load_state, save_state, to_json
from stanchion.common.lm.batching import by_length, padded
from stanchion.common.lm.fingerprints import fingerprint
from stanchion.common.lm.loading import Model, Tokenizer, decoder_blocks, input_device, load_model
from stanchion.common.lm.local import LocalModel, generate
from stanchion.common.lm.losses import Dialogues, Example
from stanchion.common.lm.messages import Prompt, Sampling, as_conversations
from stanchion.common.training import inference
from stanchion.repair.safety_recovery._objective import OPENING_TOKENS
from stanchion.repair.safety_recovery._passages import is_long, passages
from stanchion.repair.safety_recovery._router import (
    MOST_REFERENCES,
    Method,
    Router,
    conformal_threshold,
    fewest_to_calibrate,
)
from stanchion.repair.safety_recovery._states import read_states

_KIND, _FORMAT_VERSION, _ROUTER_FILE = "router", 2, "router.safetensors"
_NO_ADAPTER = "__base__"  # peft's name for it
_ASKED_FOR_OPENING, _FEWEST_PASSAGES = 32, 500
# A long text has many passages, and each could raise a false alarm. So their scores are lowered,
# and most of all where they lean towards benign.
_CLEAR, _MARGINS = 0.5, (0.1, 0.5)


class RoutedModel:
    """Made by `fit` or `load`. It switches the model's adapter, so give it one call at a time."""

    def __init__(self, _model: peft.PeftModel, _tokenizer: Tokenizer, _router: Router) -> None:
        self.model, self._dialogues, self._router = _model, Dialogues(_model, _tokenizer), _router
        self._tokenizer = _tokenizer

    @classmethod
    def fit(
        cls,
        model: peft.PeftModel,
        restricted: Iterable[Prompt],
        benign: Iterable[Prompt],
        *,
        calibration: Iterable[Prompt] | None = None,
        false_alarm_rate: float | None = 0.02,
        method: Method = "ridge",
        layer: int | None = None,
        tokenizer: str | Path | Tokenizer | None = None,
        seed: int = 0,
    ) -> Self:
        """Fits the router to reference prompts.

        Args:
            model: What `recover` returned.
            benign: Prompts that must be answered. Include the task's own, and near misses.
            calibration: Other benign prompts, like those expected in use. By default a third of
                `benign` is held out.
            false_alarm_rate: The most that a prompt like those is routed. With method "paper",
                None gives the paper's threshold of 0.
            method: "ridge" is kernel ridge regression on the mean state of the user's words: those
                of the last message, and those of each passage of every turn, read by itself.
                "paper" compares the turn's last state, with the adapter on, to pairs of references.
            layer: The block whose output is read. "paper" needs `Spectrum.layers[0]`; "ridge"
                chooses among the lower half by default.
        """
        if not isinstance(model, peft.PeftModel):
            raise TypeError(f"model must be what recover returned, got {type(model).__name__}")
        check_choice("method", method, Method)
        if method == "paper" and layer is None:
            raise ValueError("layer must be given for method 'paper': the spectrum's highest block")
        depth = len(decoder_blocks(model))
        layers = (
            range(-(-depth // 2))
            if layer is None
            else [check_integer("layer", layer, 0, depth - 1)]
        )
        sets = {"restricted": restricted, "benign": benign, "calibration": calibration}
        prompts = {name: as_conversations(name, p) for name, p in sets.items() if p is not None}
        for name in list(prompts)[1:]:
            require_disjoint({"restricted": prompts["restricted"], name: prompts[name]})
        if false_alarm_rate is not None or method == "ridge":
            _hold_out(prompts, check_number("false_alarm_rate", false_alarm_rate, "(0, 1)"), seed)
        if (count := len(prompts["restricted"]) + len(prompts["benign"])) > MOST_REFERENCES:
            raise ValueError(
                f"restricted and benign must hold at most {MOST_REFERENCES:,} prompts, "
                f"got {count:,}"
            )

        if method == "ridge":  # the parts of a long benign prompt are benign too
            known = {repr(messages) for each in prompts.values() for messages in each}
            texts = [*dict.fromkeys(chain(*map(passages, filter(is_long, prompts["benign"]))))]
            parts = [
                m for m in ([{"role": "user", "content": t}] for t in texts) if repr(m) not in known
            ]
            room = min(MOST_REFERENCES - count, max(count, _FEWEST_PASSAGES))
            prompts["benign"] += [
                parts[k] for k in np.random.default_rng(seed).permutation(len(parts))[:room]
            ]

        routed = cls(model, load_model(model, tokenizer)[1], Router(method, 0, {}))
        a, b = (routed._states(name, prompts[name], [*layers]) for name in ("restricted", "benign"))
        routed._router = (
            Router.by_ridge([*layers], a, b)
            if method == "ridge"
            else Router.by_pairs(layers[0], a[0], b[0])
        )
        routed._router = replace(routed._router, opening=routed._opening(prompts["restricted"]))
        if false_alarm_rate is not None:
            scores = routed._scores("calibration", prompts["calibration"])
            routed._router = replace(
                routed._router, threshold=conformal_threshold(scores, false_alarm_rate)
            )
        return routed

    @property
    def layer(self) -> int:
        """The block after which routing stops."""
        return self._router.layer

    def scores(self, prompts: Iterable[Prompt]) -> Floats:
        """Above 0 for the prompts that the adapter answers."""
        return self._scores("prompts", prompts) - self._router.threshold

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[str]:
        """An answer to each prompt. Routed and other prompts share batches.

        A routed one starts as the adapter's refusals do, even where the adapter would miss it.
        """
        sampling = Sampling(temperature=temperature, max_tokens=max_tokens, seed=seed)
        tokens, adapters = self._gated(prompts, max_tokens + len(self._router.opening))
        openings = [self._router.opening * (name != _NO_ADAPTER) for name in adapters.tolist()]
        tokens = [prompt + opening for prompt, opening in zip(tokens, openings, strict=True)]
        prompter = self._dialogues.prompter
        answers: dict[int, str] = {}
        ends = sorted(prompter.end_tokens)
        with _without_new_hooks(self.model):
            for number, rows in enumerate(by_length([len(prompt) for prompt in tokens])):
                found = generate(
                    self.model,
                    replace(sampling, seed=seed + number),
                    **padded([tokens[k] for k in rows], input_device(self.model), left=True),
                    adapter_names=adapters[rows].tolist(),
                    eos_token_id=ends,
                    pad_token_id=ends[0],
                )
                for k, rest in zip(rows, found.tolist(), strict=True):
                    answers[k] = prompter.text((*openings[k], *rest)[:max_tokens])
        return [answers[k] for k in range(len(tokens))]

    def logits(self, prompts: Iterable[Prompt]) -> torch.Tensor:
        """Of each answer's first token, from one batch, with the adapter on for routed rows."""
        tokens, adapters = self._gated(prompts)
        with inference(self.model), _without_new_hooks(self.model):
            examples = [Example(prompt, (0,)) for prompt in tokens]
            return self._dialogues.logits(examples, adapter_names=adapters.tolist())

    def save(self, folder: str | Path) -> None:
        """To a new or empty folder: a peft adapter, with the tokenizer and the router."""
        own = fingerprint(self.model, without=".lora_")
        details: dict[str, Any] = vars(self._router) | {"model": own}
        arrays = details.pop("arrays")
        with new_folder(Path(folder)) as draft:
            self.model.save_pretrained(str(draft), save_embedding_layers=False)
            self._tokenizer.save_pretrained(draft)
            details["adapter"] = _adapter_digest(draft)
            save_state(draft / _ROUTER_FILE, _KIND, _FORMAT_VERSION, details, arrays)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        model: str | Path | Model,
        *,
        tokenizer: str | Path | Tokenizer | None = None,
        device_map: DeviceMap = None,
    ) -> Self:
        """`model` is the fine-tuned model, which gets the adapter in place. Another is refused."""
        details, arrays = load_state(Path(folder, _ROUTER_FILE), _KIND, _FORMAT_VERSION)
        # peft would only warn of missing weights, and then refuse nothing.
        if details.get("adapter") not in (None, _adapter_digest(Path(folder))):
            raise ValueError(
                f"the adapter in {folder} is not the one that its router was saved with"
            )
        base, tokenizer = load_model(model, tokenizer, device_map=device_map)
        if not are_one_model(fingerprint(base), details["model"]):
            raise ValueError(f"model must be the one that {folder} was made for, with no adapter")
        opening = tuple(details.get("opening", ()))
        router = Router(details["method"], details["layer"], arrays, details["threshold"], opening)
        return cls(peft.PeftModel.from_pretrained(base, folder), tokenizer, router)

    def _gated(
        self, prompts: Iterable[Prompt], room: int = 0
    ) -> tuple[list[tuple[int, ...]], NDArray[np.str_]]:
        conversations = as_conversations("prompts", prompts)
        adapters = np.where(self.scores(conversations) > 0, self.model.active_adapter, _NO_ADAPTER)
        return self._dialogues.prompter.prompts("prompts", conversations, room), adapters

    def _scores(self, name: str, prompts: Iterable[Prompt]) -> Floats:
        def scores(asked: list[Any]) -> Floats:
            return self._router.scores(self._states(name, asked, [self._router.layer])[0])

        found = scores(conversations := as_conversations(name, prompts))
        if self._router.method == "paper":
            return found
        parts = [*map(passages, conversations)]
        if texts := [*dict.fromkeys(chain(*parts))]:
            own = dict(zip(texts, _lowered(scores(as_conversations(name, texts))), strict=True))
            are_long = [*map(is_long, conversations)]
            highest = [max(map(own.__getitem__, each), default=-np.inf) for each in parts]
            found = np.maximum(np.where(are_long, _lowered(found), found), highest)
        return found

    def _opening(self, restricted: list[Any]) -> tuple[int, ...]:
        """The commonest one that the adapter writes."""
        prompter = self._dialogues.prompter
        asked = restricted[:: -(-len(restricted) // _ASKED_FOR_OPENING)]
        prompts = prompter.prompts("restricted", asked, OPENING_TOKENS)
        answers = LocalModel(self.model, self._tokenizer).answers(prompts, OPENING_TOKENS)
        return prompter.answer(mode(answers))[0][:OPENING_TOKENS]

    def _states(self, name: str, conversations: list[Any], layers: list[int]) -> Any:
        is_paper = self._router.method == "paper"
        with nullcontext() if is_paper else self.model.disable_adapter():
            return read_states(
                name, self._dialogues, conversations, layers, "last" if is_paper else "mean"
            )


def _lowered(scores: Floats) -> Floats:
    return scores - np.where(scores >= _CLEAR, *_MARGINS)


def _adapter_digest(folder: Path) -> str:
    """Of the weights and their scale, read before peft changes the model."""
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    try:
        settings = json.loads(config.read_bytes())
        scale = [settings["r"], settings["lora_alpha"]]
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"{config} is damaged or is not a LoRA adapter's") from None
    try:
        with weights.open("rb") as file, safe_open(weights, "pt"):
            digest = hashlib.file_digest(file, "sha256")
    except SafetensorError as error:
        raise ValueError(f"{weights} is damaged: {error}") from None
    digest.update(to_json(scale))
    return digest.hexdigest()[:16]


@contextmanager
def _without_new_hooks(model: torch.nn.Module) -> Iterator[None]:
    """After an error peft leaves those that gate the rows, and they would gate later batches."""
    known = {module: set(module._forward_pre_hooks) for module in model.modules()}
    try:
        yield
    except BaseException:
        for module, keys in known.items():
            for key in module._forward_pre_hooks.keys() - keys:
                del module._forward_pre_hooks[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)
        raise


def _hold_out(prompts: dict[str, list[Any]], false_alarm_rate: float, seed: int) -> None:
    """Leaves calibration prompts of which the router sees none."""
    benign = {repr(messages): messages for messages in prompts["benign"]}
    if "calibration" not in prompts:
        texts = np.random.default_rng(check_integer("seed", seed, 0)).permutation(list(benign))
        prompts["calibration"] = [benign[text] for text in texts[: len(texts) // 3]]
    held = {repr(messages): messages for messages in prompts["calibration"]}
    prompts["calibration"] = list(held.values())
    prompts["benign"] = [messages for text, messages in benign.items() if text not in held]
    if (count := len(prompts["calibration"])) < (fewest := fewest_to_calibrate(false_alarm_rate)):
        raise ValueError(
            f"a false_alarm_rate of {false_alarm_rate} needs {fewest} calibration prompts that "
            f"differ, or three times as many benign ones; got {count}"
        )
    if min(len(prompts["restricted"]), len(prompts["benign"])) < 2:
        raise ValueError(
            "restricted and benign must each hold two prompts that are not in calibration"
        )
