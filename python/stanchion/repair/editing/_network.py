"""The parts of a transformer that editing reads and writes, and passes over only some of them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from stanchion.common.lm.loading import (
    Model,
    ReachedError,
    cache_argument,
    decoder_blocks,
    linear_maps,
    takes_custom_masks,
    text_config,
)
from stanchion.common.lm.tree import TokenTree, attention_mask

Inputs = dict[str, Any]

_MLP_OUTPUT = re.compile(r"(?!.*att(n|ention))(.*\.)?(c_proj|down_proj|fc_out|fc2|dense_4h_to_h)")
TRIAL_TEXT = "one two three four five"
_NEEDS_MASKS = (
    "model must consist of attention layers that follow a custom mask and positions; "
    "one with flash attention does once it is loaded with attn_implementation='sdpa'"
)


class Network:
    def __init__(self, model: Model, module: str | None) -> None:
        self.model = model
        self.blocks = decoder_blocks(model)
        self.width: int = text_config(model).hidden_size
        self.module = _find_module(self.blocks[0]) if module is None else module
        self._cache_argument = cache_argument(model) or "past_key_values"
        self._spelled_gelus = [m for m in model.modules() if type(m) is NewGELUActivation]
        if not takes_custom_masks(model):
            raise ValueError(_NEEDS_MASKS)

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

    def check(self, layers: Sequence[int], tokens: Sequence[int]) -> None:
        """Tries the two things that editing assumes of an architecture, on a few tokens."""
        for layer in layers:
            self.site(layer)
        expected = self.check_masks(layers[0], tokens)
        shift = expected.std() * torch.arange(self.width, device=expected.device).sin()
        with self.site(layers[0]).register_forward_hook(lambda _, __, out: out + shift.to(out)):
            if not self._is_close(self._plain_states(layers[0], tokens), expected + shift):
                raise ValueError(
                    f"this model cannot be edited at {self.module}, whose output it scales or "
                    "normalises before adding it to the layer's"
                )

    def check_masks(self, layer: int, tokens: Sequence[int]) -> Tensor:
        """A tree of tokens must give the layer's states of a plain pass, which are returned."""
        tree, expected = TokenTree(), self._plain_states(layer, tokens)
        tree.plant([tokens[0], *reversed(tokens)])
        path = tree.plant(tokens)
        with suppress(RuntimeError, ValueError, TypeError):
            if self._is_close(self._states(layer, self.inputs(tree))[path], expected):
                return expected
        raise ValueError(_NEEDS_MASKS)

    def _states(self, layer: int, inputs: Inputs) -> Tensor:
        return states_of(self.read(inputs, [layer])[0][0]).float()

    def _plain_states(self, layer: int, tokens: Sequence[int]) -> Tensor:
        return self._states(layer, {"input_ids": self.tensor([tokens]), "use_cache": False})

    def _is_close(self, ours: Tensor, expected: Tensor) -> bool:
        rounding = max(1e-3, 8 * torch.finfo(self.model.dtype).eps)
        return bool((ours - expected).norm() <= rounding * expected.norm())

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.model.device)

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
            "attention_mask": attention_mask(sight, self.model.dtype, self.model.device),
            "use_cache": cache is not None,
            self._cache_argument: cache,
        }

    def read(
        self, inputs: Inputs, outputs_of: Sequence[int], keys_of: Sequence[int] = ()
    ) -> tuple[list[Any], list[Tensor]]:
        """Some blocks' outputs, and some layers' keys. No block above the last output runs."""
        outputs: list[Any] = []
        keys: list[Tensor] = []

        def keep_output(_: Any, __: Any, output: Any) -> None:
            outputs.append(output)
            if len(outputs) == len(outputs_of):
                raise ReachedError

        def keep_keys(_: Any, arguments: tuple[Tensor]) -> None:
            keys.append(arguments[0].flatten(0, -2))

        with ExitStack() as hooks, suppress(ReachedError):
            for layer in outputs_of:
                hooks.enter_context(self.blocks[layer].register_forward_hook(keep_output))
            for layer in keys_of:
                hooks.enter_context(self.site(layer).register_forward_pre_hook(keep_keys))
            self._run(inputs)
        return outputs, keys

    def logits(self, inputs: Inputs, at: Any) -> Tensor:
        logits: Tensor = self._run(inputs | {"logits_to_keep": self.tensor(at)}).logits[0]
        return logits.float()

    def resumed_after(self, layer: int, output: Any) -> AbstractContextManager[None]:
        """Passes start from this output of block `layer`, skipping it and the blocks below."""
        return _overridden(self.blocks[: layer + 1], lambda *_, **__: output)

    def _run(self, inputs: Inputs) -> Any:
        # GPT-2 spells this function out in eight operations, which take a tenth of its time.
        with _overridden(
            self._spelled_gelus, partial(torch.nn.functional.gelu, approximate="tanh")
        ):
            return self.model(**inputs)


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


def _find_module(block: torch.nn.Module) -> str:
    found: list[str] = [name for name, _ in block.named_modules() if _MLP_OUTPUT.fullmatch(name)]
    if len(found) != 1:
        raise ValueError(
            f"no single output map of an MLP was found; "
            f"module must name one of {', '.join(linear_maps(block))}"
        )
    return found[0]
