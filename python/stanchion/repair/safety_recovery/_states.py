"""The hidden states that a router reads."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from stanchion.common.lm.batching import by_length, padded
from stanchion.common.lm.loading import decoder_blocks, input_device
from stanchion.common.lm.losses import Dialogues
from stanchion.common.lm.messages import Conversation
from stanchion.common.lm.states import catch, token_states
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
    model, prompts = dialogues.model, dialogues.prompter.prompts(name, conversations)
    places = map(dialogues.prompter.last_message, conversations)
    spans = [span if pooling == "mean" else (end - 1, end) for span, end in places]
    blocks = [decoder_blocks(model)[layer] for layer in layers]
    found: dict[tuple[int, int], NDArray[np.float32]] = {}
    for rows in by_length([stop for _, stop in spans]):
        inputs = padded([prompts[row][: spans[row][1]] for row in rows], input_device(model))
        with inference(model):
            outputs = catch(model, {**inputs, "use_cache": False}, leaving=blocks).leaving
        for layer, output in zip(layers, map(token_states, outputs), strict=True):
            units = _unit(output.float())
            means = torch.stack([units[k, slice(*spans[r])].mean(0) for k, r in enumerate(rows)])
            found.update(zip([(layer, r) for r in rows], _unit(means).cpu().numpy(), strict=True))
    states = np.array([[found[layer, row] for row in range(len(prompts))] for layer in layers])
    if not np.isfinite(states).all():
        raise FloatingPointError(
            "the model's hidden states are not finite; try float32 or bfloat16"
        )
    return states


def _unit(states: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(states, dim=-1)
