"""One layer's states, without keeping the others or running the layers above."""

import threading
from typing import Any

import torch

from stanchion._options import check_integer
from stanchion.common.lm.loading import Model, ReachedError, decoder_blocks


class Tap:
    """Runs a model, and catches the states that enter block `layer`: `hidden_states[layer]`."""

    def __init__(self, model: Model, layer: int | None) -> None:
        blocks = decoder_blocks(model)
        self.model = model
        self.device = model.device
        layer = len(blocks) // 2 if layer is None else layer
        self.layer = check_integer("layer", layer, 0, len(blocks) - 1)
        self._block = blocks[self.layer]

    def run(self, *, stop: bool, only_last: bool, **inputs: Any) -> tuple[torch.Tensor, Any]:
        """The (batch, tokens, width) states, and the model's output unless told to stop there."""
        caught, thread = [], threading.get_ident()

        def catch(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if threading.get_ident() != thread:  # someone else's call of a shared model
                return
            caught.append((args[0] if args else kwargs["hidden_states"]).clone())
            if stop:
                raise ReachedError

        with self._block.register_forward_pre_hook(catch, with_kwargs=True):
            try:
                output = self.model(**inputs)
            except ReachedError:
                output = None
        states, tokens = caught[0] if caught else torch.empty(0), inputs["input_ids"]
        if states.shape[1:-1] == tokens.shape:  # parallel streams, of which the first is the main
            states = states[0]
        if only_last and states.ndim == 3:  # some models drop the other tokens early
            states, tokens = states[:, -1:], tokens[:, -1:]
        if states.shape[:-1] != tokens.shape:
            raise ValueError(f"model must pass one state per token into its layer {self.layer}")
        return states, output

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, device=self.device)
