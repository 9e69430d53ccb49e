"""The parts of a transformer that editing reads and writes, and passes over only some of them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from stanchion.common.lm.batching import Tokens
from stanchion.common.lm.loading import (
    Model,
    cache_argument,
    decoder_blocks,
    input_device,
    linear_maps,
    text_config,
)
from stanchion.common.lm.runner import Runner, are_close
from stanchion.common.lm.states import catch
from stanchion.common.lm.tree import TokenTree, attention_mask

Inputs = dict[str, Any]

_MLP_OUTPUT = re.compile(r"(?!.*att(n|ention))(.*\.)?(c_proj|down_proj|fc_out|fc2|dense_4h_to_h)")


class Network:
    def __init__(self, model: Model, module: str | None, trial: Tokens) -> None:
        self.model, self.runner, self._trial = model, Runner(model, trial), trial[:8]
        self._device = input_device(model)
        self.blocks = decoder_blocks(model)
        self.width: int = text_config(model).hidden_size
        self.module = self._find_module() if module is None else module
        self._cache_argument = cache_argument(model) or "past_key_values"
        self._spelled_gelus = [m for m in model.modules() if type(m) is NewGELUActivation]

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"editing does not support this {self.model.config.model_type}: {reason}")

    def site(self, layer: int) -> Any:
        """The linear map of this layer that edits change."""
        try:
            site = self.blocks[layer].get_submodule(self.module)
        except AttributeError:
            site = None
        is_plain = isinstance(site, torch.nn.Linear | Conv1D) and site.weight.element_size() > 1
        if site is None or not is_plain or len(as_matrix(site, site.weight)) != self.width:
            raise ValueError(
                f"module must name an unquantised linear map onto the {self.width} features of "
                f"layer {layer}, got {self.module!r}; it has "
                f"{', '.join(linear_maps(self.blocks[layer]))}"
            )
        return site

    def key_size(self, layer: int) -> int:
        return as_matrix(self.site(layer), self.site(layer).weight).shape[1]

    def check(self, layers: Sequence[int]) -> None:
        """Tries what editing assumes: trees, and that a map's output is added to its layer's."""
        if not self.runner.longest_in_tree:
            raise self.refusal(
                "its layers must all be attention that follows a custom mask and positions, as "
                "flash attention does once it is loaded with attn_implementation='sdpa'"
            )
        for layer in layers:
            if self.site(layer).weight.is_meta:
                raise self.refusal("its weights must be in memory, and device_map offloaded some")

        def states() -> Tensor:
            inputs = {"input_ids": self.tensor([self._trial]), "use_cache": False}
            return states_of(self.read(inputs, layers[:1])[0][0]).float()

        expected = states()
        shift = expected.std() * torch.arange(self.width, device=expected.device).sin()
        with self.site(layers[0]).register_forward_hook(lambda _, __, out: out + shift.to(out)):
            if not are_close(states(), expected + shift, self.model.dtype, 1e-3):
                raise self.refusal(
                    f"it cannot be edited at {self.module}, whose output it scales or "
                    "normalises before adding it to the layer's"
                )

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self._device)

    def inputs(
        self,
        tree: TokenTree,
        nodes: Any = slice(None),
        sight: NDArray[np.bool_] | None = None,
        cache: Any = None,
    ) -> Inputs:
        """For a pass over some of the nodes, `sight` has a column per cached, then new, node."""
        sight = tree.sight() if sight is None else sight
        return {
            "input_ids": self.tensor(np.array(tree.tokens)[nodes])[None],
            "position_ids": self.tensor(np.array(tree.depths)[nodes])[None],
            "attention_mask": attention_mask(sight, self.model.dtype, self._device),
            "use_cache": cache is not None,
            self._cache_argument: cache,
        }

    def read(
        self, inputs: Inputs, outputs_of: Sequence[int], keys_of: Sequence[int] = ()
    ) -> tuple[list[Any], list[Tensor]]:
        """Some blocks' outputs, and some layers' keys. No block above the last output runs."""
        blocks, sites = [self.blocks[k] for k in outputs_of], [*map(self.site, keys_of)]
        keys, outputs, _ = catch(self._run, inputs, entering=sites, leaving=blocks)
        return outputs, [each.flatten(0, -2) for each in keys]

    def logits(self, inputs: Inputs, at: Any) -> Tensor:
        logits: Tensor = self._run(**inputs, logits_to_keep=self.tensor(at)).logits[0]
        return logits.float()

    def resumed_after(self, layer: int, output: Any) -> AbstractContextManager[None]:
        """Passes start from this output of block `layer`, skipping it and the blocks below."""
        return _overridden(self.blocks[: layer + 1], lambda *_, **__: output)

    def _run(self, **inputs: Any) -> Any:
        # GPT-2 spells this function out in eight operations, which take a tenth of its time.
        with _overridden(
            self._spelled_gelus, partial(torch.nn.functional.gelu, approximate="tanh")
        ):
            return self.model(**inputs)

    def _find_module(self) -> str:
        block = self.blocks[0]
        found: list[str] = [
            name for name, _ in block.named_modules() if _MLP_OUTPUT.fullmatch(name)
        ]
        if len(found) != 1:
            raise self.refusal(
                "no single output map of an MLP was found; "
                f"module must name one of {', '.join(linear_maps(block))}"
            )
        return found[0]


@contextmanager
def _overridden(modules: Iterable[Any], forward: Callable[..., Any]) -> Iterator[None]:
    own = {module: vars(module).get("forward") for module in modules}  # accelerate sets these
    try:
        for module in own:
            module.forward = forward
        yield
    finally:
        for module, before in own.items():
            vars(module).pop("forward", None)
            if before is not None:
                module.forward = before


def states_of(output: Any) -> Tensor:
    """The (tokens, width) states in a block's output, which some models wrap in a tuple."""
    states: Tensor = output[0] if isinstance(output, tuple) else output
    return states[0]


def with_states(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    states = change(states_of(output))[None]
    return (states, *output[1:]) if isinstance(output, tuple) else states


def as_matrix(site: torch.nn.Module, weight: Any) -> Tensor:
    """A view of shape (out, in). GPT-2 stores the transpose."""
    matrix: Tensor = weight.T if isinstance(site, Conv1D) else weight
    return matrix
