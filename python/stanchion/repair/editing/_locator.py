"""What an edit needs to know about a model: keys, their moments, and targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from stanchion._options import DeviceMap, check_integer
from stanchion.common.lm.batching import passes
from stanchion.common.lm.loading import Model, Tokenizer, load_model
from stanchion.common.lm.runner import TRIAL_TEXT
from stanchion.common.progress import track
from stanchion.common.training import inference
from stanchion.repair.editing import _moments
from stanchion.repair.editing._facts import Facts, read_facts
from stanchion.repair.editing._network import Network
from stanchion.repair.editing._prompts import Encoder, Request, style_of
from stanchion.repair.editing._subjects import Ascent
from stanchion.repair.editing._targets import Descent, find_shifts, limits_of
from stanchion.repair.editing._wordings import Style

_MAX_DEFAULT_LAYERS = 7


@dataclass(frozen=True)
class Keys:
    """Taken at each subject's last token, in two contexts: the fact's own, and the others' mean.

    Attributes:
        keys: The edited maps' inputs, of shape (facts, layers, contexts, features).
        states: The layers' outputs, (facts, layers, contexts, width).
    """

    keys: NDArray[np.float32]
    states: NDArray[np.float32]


@dataclass(frozen=True)
class Targets:
    """What to add to the layers' outputs at each subject's last token.

    Attributes:
        shifts: Of shape (facts, layers, width).
        states: The outputs with the shifts, (facts, layers, contexts, width).
    """

    shifts: NDArray[np.float32]
    states: NDArray[np.float32]


class Locator:
    """Measures a model as it is at each call, and never changes it.

    `Editor` uses one. Use your own to build another update rule on the same measurements.

    Args:
        model: A name, a folder or a loaded causal language model.
        layers: Those to edit. By default up to seven, spread over the lower half of the model.
        module: The linear map to edit, named within a layer. By default the MLP's last.
        chat: Whether prompts go through the chat template; by default if there is one.
    """

    def __init__(
        self,
        model: str | Path | Model,
        *,
        tokenizer: str | Path | Tokenizer | None = None,
        device_map: DeviceMap = None,
        layers: int | Sequence[int] | None = None,
        module: str | None = None,
        chat: bool | Style | None = None,
    ) -> None:
        self.model, self.tokenizer = load_model(model, tokenizer, device_map=device_map)
        self._encoder = Encoder(self.model, self.tokenizer, style_of(self.tokenizer, chat))
        self.chat = self._encoder.style.is_chat
        self._network = Network(self.model, module, self._encoder.plain(TRIAL_TEXT))
        self.module = self._network.module
        self._use(_choose_layers(layers, self._network))

    def _use(self, layers: tuple[int, ...]) -> None:
        self.layers = layers
        with inference(self.model):
            self._network.check(layers)

    def moments(
        self,
        text: _moments.Text,
        *,
        max_tokens: int = _moments.MAX_TOKENS,
        cache: bool | str | Path = True,
        progress: bool = False,
    ) -> list[NDArray[np.float32]]:
        """Per layer, the mean of k kᵀ over the keys of ordinary text, made positive definite.

        For a chat model, half of the text is set as conversations.

        Args:
            text: A plain text file, a table with `text`, or an iterable of strings.
            max_tokens: How much of the text's start to read.
            cache: A folder for the results, True for ~/.cache/stanchion/editing, or False.
        """
        windows = _moments.as_read(self._encoder, _moments.windows(self._encoder, text, max_tokens))
        folder = _moments.cache_folder(cache)
        with inference(self.model):
            return _moments.second_moments(self._network, self.layers, windows, folder, progress)

    def keys(self, facts: Facts) -> Keys:
        ascent = Ascent(self._network, self._requests(facts))
        with inference(self.model):
            keys, states = zip(*map(ascent.read, self.layers), strict=True)
        return Keys(torch.stack(keys, 1).numpy(), torch.stack(states, 1).numpy())

    def targets(
        self, facts: Facts, *, descent: Descent | None = None, progress: bool = False
    ) -> Targets:
        """The shifts of the layers' outputs that, together, give each fact's new answer."""
        requests, limits = self._requests(facts), limits_of(descent, is_chat=self.chat)
        pending = track(requests, "Targets", unit="fact", progress=progress)
        with inference(self.model):
            found = [
                find_shifts(self._network, self.layers, [[each] for each in batch], limits)
                for batch in passes(pending, Request.size)
            ]
        shifts, states = (torch.cat(part).numpy() for part in zip(*found, strict=True))
        return Targets(shifts, states)

    def _requests(self, facts: Facts) -> list[Request]:
        if not (requests := self._encoder.requests(read_facts(facts))):
            raise ValueError("facts must not be empty")
        return requests


def spread(
    network: Network, first: int, last: int, count: int = _MAX_DEFAULT_LAYERS
) -> tuple[int, ...]:
    """As many layers as are worth their memory, from `first` to `last`."""
    usable = network.alike(range(first, last + 1))
    places = np.linspace(0, len(usable) - 1, count)
    return tuple(sorted({usable[round(k)] for k in places}))


def _choose_layers(layers: int | Sequence[int] | None, network: Network) -> tuple[int, ...]:
    depth = len(network.blocks)
    if layers is None:
        # A shift in the last layer could reach no later token.
        return spread(network, 0, max(0, min(depth // 2, depth - 2)))
    listed = list(layers) if isinstance(layers, Sequence | np.ndarray) else [layers]
    chosen = sorted(check_integer("layers", layer, 0, max(0, depth - 2)) for layer in listed)
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"layers must be one or more distinct layers, got {layers!r}")
    return tuple(chosen)
