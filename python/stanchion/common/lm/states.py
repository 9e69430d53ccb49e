"""Reading a model's hidden states, without keeping the others or running the layers above."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from stanchion._options import check_integer
from stanchion.common.lm.batching import sent
from stanchion.common.lm.loading import Model, decoder_blocks, input_device
from stanchion.common.lm.products import quick_products


class _ReachedError(Exception):
    """Stops a forward pass whose later blocks are not needed."""


class Caught(NamedTuple):
    entering: list[Tensor]
    leaving: list[Any]  # as the modules give them, which is a tuple for some
    output: Any  # the model's, unless it was stopped


def for_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that leaves alone other threads' calls of a shared model."""
    thread = threading.get_ident()
    return lambda *given: hook(*given) if threading.get_ident() == thread else None


def catch(
    model: Callable[..., Any],
    inputs: Mapping[str, Any],
    *,
    entering: Sequence[Module] = (),
    leaving: Sequence[Module] = (),
    stop: bool = True,
) -> Caught:
    """What enters and leaves these modules. With `stop`, nothing runs after the last of them."""
    found: dict[tuple[Module, bool], Any] = {}

    def keep(is_input: bool, module: Module, args: Any, value: Any) -> None:
        if is_input:  # a copy, since some blocks add to their input in place
            value = (args[0] if args else value["hidden_states"]).clone()
        found.setdefault((module, is_input), value)
        if stop and len(found) == len(entering) + len(leaving):
            raise _ReachedError

    before, after = (for_this_thread(partial(keep, is_input)) for is_input in (True, False))
    output = None
    with ExitStack() as hooks, suppress(_ReachedError):
        for module in entering:
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        for module in leaving:
            hooks.enter_context(module.register_forward_hook(after))
        output = model(**inputs)
    if len(found) < len(entering) + len(leaving):
        raise ValueError("model must call each of its layers in a forward pass")
    return Caught([found[m, True] for m in entering], [found[m, False] for m in leaving], output)


def token_states(caught: Any) -> Tensor:
    """The (batch, tokens, width) states in a block's input or output."""
    states: Tensor = caught[0] if isinstance(caught, tuple) else caught
    return states[0] if states.ndim == 4 else states  # of parallel streams, the first is the main


class Tap:
    """Runs a model, and catches `hidden_states[layer]`. Without a layer, they have no width."""

    def __init__(self, model: Model, layer: int | None = None) -> None:
        self.model, self.device, self._blocks = model, input_device(model), []
        if layer is not None:
            blocks = decoder_blocks(model)
            self._blocks = [blocks[check_integer("layer", layer, 0, len(blocks) - 1)]]

    def run(self, *, stop: bool, only_last: bool = False, **inputs: Any) -> tuple[Tensor, Any]:
        """The (batch, tokens, width) states, and the model's output unless told to stop there."""
        with quick_products(self.device):
            caught, _, output = catch(self.model, inputs, entering=self._blocks, stop=stop)
        tokens = inputs["input_ids"]
        states = token_states(caught[0]) if caught else tokens.new_empty(*tokens.shape, 0)
        if only_last and states.ndim == 3:  # some models drop the other tokens early
            states, tokens = states[:, -1:], tokens[:, -1:]
        if states.shape[:-1] != tokens.shape:
            raise ValueError("model must pass one state per token into each layer")
        return states, output

    def tensor(self, values: Any) -> Tensor:
        return values if isinstance(values, Tensor) else sent(values, self.device)
