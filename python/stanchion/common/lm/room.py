"""How much of a model's work fits on its GPU at once."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from stanchion.common.lm.batching import by_length
from stanchion.common.lm.loading import Model, input_device, text_config

Result = TypeVar("Result")

_SHARE = 0.75  # of the free memory


class Room:
    """Counted in tokens. Each time that the memory runs out, later batches are half as large."""

    def __init__(self, model: Model) -> None:
        config, size = text_config(model), model.dtype.itemsize
        width = model.get_input_embeddings().weight.shape[1]
        heads = getattr(config, "num_attention_heads", None) or 1
        share = (getattr(config, "num_key_value_heads", None) or heads) / heads
        # Its keys and values, and what one layer holds of it while it runs.
        self._bytes = size * width * (2 * share * config.num_hidden_layers + 20)
        # A sequence's logits, and their copies in float32 while a token is chosen.
        self.for_logits = int(20 * config.vocab_size / self._bytes)
        self._device, self._most = input_device(model), 2**30

    def run(
        self, sizes: Sequence[int], work: Callable[[list[int]], Sequence[Result]]
    ) -> list[Result]:
        """`work` on batches of the items' numbers. Those of a batch are padded to its largest."""
        found: dict[int, Result] = {}
        while left := [k for k in range(len(sizes)) if k not in found]:
            for places in by_length([sizes[k] for k in left], min(self._most, self._free())):
                rows = [left[k] for k in places]
                try:
                    found.update(zip(rows, work(rows), strict=True))
                except torch.OutOfMemoryError:
                    if len(rows) == 1:
                        raise
                    self._most = (len(rows) + 1) // 2 * sizes[rows[-1]]
                    break
        return [found[k] for k in range(len(sizes))]

    def _free(self) -> int:
        """A power of two, so that two runs mostly have the same batches, and round alike."""
        cuda, device = torch.cuda, self._device
        cached = cuda.memory_reserved(device) - cuda.memory_allocated(device)
        tokens = int(_SHARE * (cuda.mem_get_info(device)[0] + cached) / self._bytes)
        return 1 << tokens.bit_length() >> 1
