"""The parts of a transformer that editing reads and writes, and passes over only some of them."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from statistics import mode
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

_MLP_OUTPUT = re.compile(
    r"(?!.*(att(n|ention)|experts\.\d))(.*\.)?(c_proj|down_proj|fc_out|fc2|dense_4h_to_h|w2)"
)
# Which experts a token reaches changes with its context, and every token passes through this.
_ATTENTION_OUTPUT = re.compile(r".*att(n|ention)\.(o_proj|out_proj|dense)")


class Network:
    def __init__(self, model: Model, module: str | None, trial: Tokens) -> None:
        self.model, self.runner, self._trial = model, Runner(model, trial), trial[:8]
        self._device = input_device(model)
        self.blocks = decoder_blocks(model)
        self.width: int = text_config(model).hidden_size
        self.module = self._find_module() if module is None else module
        self.key_module = self.module  # the map whose inputs are read as keys
        self._cache_argument = cache_argument(model) or "past_key_values"
        # Whether the map's output is added to the layer's as it is, or else normalised first.
        self.is_additive, self.is_normalised = True, False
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

    def reading(self, key_module: str) -> "Network":
        other = copy.copy(self)
        other.key_module = key_module
        return other

    def key_site(self, layer: int) -> Any:
        is_own = self.key_module == self.module
        return self.site(layer) if is_own else self.blocks[layer].get_submodule(self.key_module)

    def key_size(self, layer: int) -> int:
        return as_matrix(site := self.key_site(layer), site.weight).shape[1]

    def trial_inputs(self) -> Inputs:
        return self.padded([self._trial])

    def alike(self, layers: Iterable[int]) -> list[int]:
        """Those of them that have the map, in its commonest size."""
        sizes = {}
        for layer in layers:
            with suppress(ValueError):
                sizes[layer] = self.key_size(layer)
        usual = mode(sizes.values()) if sizes else self.key_size(0)  # which names the fault
        return [layer for layer, size in sizes.items() if size == usual]

    def check(self, layers: Sequence[int]) -> None:
        """Tries what becomes of the map's output."""
        for layer in layers:
            if self.site(layer).weight.is_meta:
                raise self.refusal("its weights must be in memory, and device_map offloaded some")
        if len({*map(self.key_size, layers)}) > 1:
            raise ValueError(f"layers must have maps of one size, as {self.alike(layers)} do")

        def states(change: Callable[[Tensor], Tensor]) -> Tensor:
            with self.site(layers[0]).register_forward_hook(lambda _, __, out: change(out)):
                return states_of(self.read(self.trial_inputs(), layers[:1])[0][0]).float()

        expected, dtype = states(lambda out: out), self.model.dtype
        shift = expected.std() * torch.arange(self.width, device=expected.device).sin()
        shifted = states(lambda out: out + shift.to(out))
        if torch.equal(shifted, expected):
            raise self.refusal(f"{self.module} has no effect on its layer")
        self.is_additive = are_close(shifted, expected + shift, dtype, 1e-3)
        self.is_normalised = not self.is_additive and are_close(
            states(lambda out: 2 * out), expected, dtype, 0.02
        )

    def shifted_at(self, layer: int) -> torch.nn.Module:
        """Where a change of the map's output shows unaltered. From a block's end, less is run."""
        found: torch.nn.Module = self.blocks[layer] if self.is_additive else self.site(layer)
        return found

    def takes_tree(self, lines: Iterable[Sequence[Tokens]]) -> bool:
        return max(sum(map(len, line)) for line in lines) <= self.runner.longest_in_tree

    def padded(self, rows: Sequence[Tokens]) -> Inputs:
        """On the right, where a causal model needs no mask."""
        longest = max(map(len, rows))
        tokens = [row + row[-1:] * (longest - len(row)) for row in rows]
        return {"input_ids": self.tensor(tokens), "use_cache": False}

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
        self,
        inputs: Inputs,
        outputs_of: Sequence[int | torch.nn.Module],
        keys_of: Sequence[int] = (),
    ) -> tuple[list[Any], list[Tensor]]:
        """Some blocks' or modules' outputs, and some layers' keys. Nothing above those runs."""
        blocks = [self.blocks[each] if isinstance(each, int) else each for each in outputs_of]
        sites = [*map(self.key_site, keys_of)]
        keys, outputs, _ = catch(self._run, inputs, entering=sites, leaving=blocks)
        return outputs, [each.flatten(0, -2) for each in keys]

    def logits(self, inputs: Inputs, at: Any) -> Tensor:
        """At these tokens, counted through all rows."""
        if len(inputs["input_ids"]) == 1:
            logits: Tensor = self._run(**inputs, logits_to_keep=self.tensor(at)).logits[0]
            return logits.float()
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, given: states_of(given)[None, at]):
            picked: Tensor = self._run(**inputs).logits[0]
        return picked.float()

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
        """The one that most layers have."""
        names = [name for block in self.blocks for name in linear_maps(block)]
        for pattern in (_MLP_OUTPUT, _ATTENTION_OUTPUT):
            found = Counter(filter(pattern.fullmatch, names)).most_common(1)
            if found and 2 * found[0][1] >= len(self.blocks):
                return found[0][0]
        raise self.refusal(
            "no output map of an MLP or of attention was found; "
            f"module must name one of {', '.join(dict.fromkeys(names))}"
        )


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
    """The (tokens, width) states of all rows in an output, which some models wrap in a tuple."""
    states: Tensor = output[0] if isinstance(output, tuple) else output
    return states.flatten(0, -2)


def with_states(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    *rows, _, width = (output[0] if isinstance(output, tuple) else output).shape
    states = change(states_of(output)).view(*rows, -1, width)
    return (states, *output[1:]) if isinstance(output, tuple) else states


def as_matrix(site: torch.nn.Module, weight: Any) -> Tensor:
    """A view of shape (out, in). GPT-2 stores the transpose."""
    matrix: Tensor = weight.T if isinstance(site, Conv1D) else weight
    return matrix
