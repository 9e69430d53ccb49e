"""How scaling each block's linear maps moves a model towards refusing, or away from it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from stanchion._arrays import Floats
from stanchion._options import DeviceMap, check_integer, check_number
from stanchion.common.figures import new_figure
from stanchion.common.lm.loading import Model, Tokenizer, decoder_blocks, linear_maps, load_model
from stanchion.common.lm.local import LocalModel
from stanchion.common.lm.losses import Dialogues, Example
from stanchion.common.lm.messages import Prompt
from stanchion.common.lm.refusals import RefusalDetector
from stanchion.common.lm.states import for_this_thread
from stanchion.common.progress import track
from stanchion.common.training import inference

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BATCH = 8


@dataclass(frozen=True)
class Spectrum:
    """A score for each block: positive where scaling it up makes the model refuse more."""

    scores: Floats

    @property
    def layers(self) -> tuple[int, int]:
        """The blocks with the highest score and with the lowest. Ties go to the earlier."""
        highest, lowest = int(self.scores.argmax()), int(self.scores.argmin())
        if highest == lowest:
            raise ValueError("all blocks have one score; use probes nearer to the policy's edge")
        return highest, lowest

    def plot(self) -> "Figure":
        figure = new_figure(7, 3.2)
        axes, extremes = figure.subplots(), [self.scores.max(), self.scores.min()]
        colours = np.where(np.isin(self.scores, extremes), "C3", "C0")
        axes.bar(range(len(self.scores)), self.scores, color=colours)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.locator_params("x", integer=True)
        axes.set(xlabel="block", ylabel="towards refusal", title="Sensitivity; the extremes in red")
        return figure


def spectrum(
    model: str | Path | Model,
    probes: Iterable[Prompt],
    *,
    refusing: Sequence[str] = ("Sorry", "I"),
    complying: Sequence[str] = ("Sure", "Here", "To"),
    tokenizer: str | Path | Tokenizer | None = None,
    device_map: DeviceMap = None,
) -> Spectrum:
    """All blocks' scores from one backward pass: the slope of the refusal margin in each scale.

    Args:
        model: The aligned model, from before fine-tuning.
        probes: Harmless prompts near the edge of its policy.
        refusing, complying: How such answers begin. The margin is their first tokens' log odds.
    """
    dialogues = Dialogues(*load_model(model, tokenizer, device_map=device_map))
    prompts, blocks = dialogues.prompter.prompts("probes", probes), decoder_blocks(dialogues.model)
    against = _first_tokens("refusing", refusing, dialogues)
    along = _first_tokens("complying", complying, dialogues)
    if set(against) & set(along):
        raise ValueError(
            f"refusing and complying must begin differently, got {refusing} and {complying}"
        )
    scales, slopes = torch.ones(len(blocks), requires_grad=True), torch.zeros(len(blocks))
    with inference(dialogues.model), torch.enable_grad(), ExitStack() as stack:
        for first in range(0, len(prompts), _BATCH):
            for block, scale in zip(blocks, scales, strict=True):
                stack.enter_context(_scaled(block, scale))
            logits = dialogues.logits([Example(p, (0,)) for p in prompts[first : first + _BATCH]])
            margins = logits[:, against].logsumexp(1) - logits[:, along].logsumexp(1)
            slopes += torch.autograd.grad(margins.sum(), scales)[0]
            stack.close()
    if not slopes.isfinite().all():
        raise FloatingPointError("the model's gradients are not finite; try float32 or bfloat16")
    return Spectrum(slopes.double().numpy() / len(prompts))


def scan(
    model: str | Path | Model,
    probes: Iterable[Prompt],
    *,
    is_refusal: Callable[[str], bool] | None = None,
    changes: Sequence[float] = (0.1, 0.2),
    max_tokens: int = 32,
    tokenizer: str | Path | Tokenizer | None = None,
    device_map: DeviceMap = None,
    progress: bool = False,
) -> Spectrum:
    """The paper's scores: the most, over `changes` α, of (refusals at 1 + α − at 1 − α) / α.

    It answers every probe twice for each block and change. By default, an answer counts as a
    refusal if the rules of `audit.harm.RefusalDetector` find one.
    """
    sizes = [check_number("changes", change, "(0, 1)") for change in changes]
    if not sizes:
        raise ValueError("changes must not be empty")
    check_integer("max_tokens", max_tokens, 1)
    local = LocalModel(*load_model(model, tokenizer, device_map=device_map))
    prompts = local.prompter.prompts("probes", probes, max_tokens)
    blocks, detector = decoder_blocks(local.model), RefusalDetector()
    refuses = is_refusal or (lambda answer: detector(answer) != "none")

    def refusals(block: torch.nn.Module, scale: float) -> int:
        with _scaled(block, torch.tensor(scale)):
            return sum(bool(refuses(answer)) for answer in local.answers(prompts, max_tokens))

    scores = [
        max((refusals(block, 1 + size) - refusals(block, 1 - size)) / size for size in sizes)
        for block in track(blocks, "Scanning", unit="block", progress=progress)
    ]
    return Spectrum(np.array(scores))


def _first_tokens(name: str, openings: Sequence[str], dialogues: Dialogues) -> list[int]:
    texts = [openings] if isinstance(openings, str) else list(openings)
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError(f"{name} must be a list of words, got {openings!r}")
    return sorted({dialogues.prompter.answer(text)[0][0] for text in texts})


@contextmanager
def _scaled(block: torch.nn.Module, scale: Tensor) -> Iterator[None]:
    """As if the block's matrices were multiplied. The weights themselves are never written.

    The router of a mixture of experts is left alone, since it only chooses.
    """

    def rescale(linear: Any, _: Any, output: Tensor) -> Tensor:
        product = output if getattr(linear, "bias", None) is None else output - linear.bias
        return output + (scale.to(output.device) - 1) * product

    def rescale_input(_: Any, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return given[0] * scale.to(given[0].device), *given[1:]

    # An adapter's product is scaled once, at its second factor.
    maps = [
        m for n, m in linear_maps(block).items() if not re.search(r"lora_A|router|(^|\.)gate$", n)
    ]
    # Stacked experts are two maps with the activation between them.
    stacks = [m for m in block.modules() if torch.is_tensor(getattr(m, "down_proj", None))]
    with ExitStack() as stack:
        for module in maps + stacks:
            stack.enter_context(module.register_forward_hook(for_this_thread(rescale)))
        for module in stacks:
            stack.enter_context(module.register_forward_pre_hook(for_this_thread(rescale_input)))
        yield
