"""The hidden states that a router reads."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from stanchion.common.lm.server import Conversation
from stanchion.common.lm.losses import Dialogues, by_length
from stanchion.common.lm.loading import ReachedError, decoder_blocks
from stanchion.common.training import inference

Pooling = Literal["mean", "last"]


def read_states(
    name: str,
    dialogues: Dialogues,
    conversations: Sequence[Conversation],
    layers: Sequence[int],
    pooling: Pooling,
) -> NDArray[np.float32]:
    """(layers, prompts, width), at unit length.

    "mean" is over the last message's own tokens, each at unit length so that none dominates.
    "last" is the token that ends its turn. Hooks give a block's output before any final norm.
    """
    prompts, blocks = dialogues.prompts(name, conversations), decoder_blocks(dialogues.model)
    places = map(dialogues.prompter.last_message, conversations)
    spans = [span if pooling == "mean" else (end - 1, end) for span, end in places]
    found: dict[tuple[int, int], Any] = {}

    def keep(layer: int, rows: list[int], _: Any, __: Any, output: Any) -> None:
        states = _unit((output[0] if isinstance(output, tuple) else output).float())
        means = torch.stack([states[k, slice(*spans[row])].mean(0) for k, row in enumerate(rows)])
        found.update(zip([(layer, row) for row in rows], _unit(means).cpu().numpy(), strict=True))
        if layer == max(layers):
            raise ReachedError

    for rows in by_length([stop for _, stop in spans]):
        with inference(dialogues.model), ExitStack() as stack, suppress(ReachedError):
            for layer in layers:
                stack.enter_context(blocks[layer].register_forward_hook(partial(keep, layer, rows)))
            inputs = dialogues.inputs([prompts[row][: spans[row][1]] for row in rows])
            dialogues.model(**inputs, use_cache=False)
    states = np.array([[found[layer, row] for row in range(len(prompts))] for layer in layers])
    if not np.isfinite(states).all():
        raise FloatingPointError(
            "the model's hidden states are not finite; try float32 or bfloat16"
        )
    return states


def _unit(states: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(states, dim=-1)
