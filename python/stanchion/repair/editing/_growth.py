"""Room for new neurons in a model's MLPs, in a form that its own configuration describes."""

import copy
import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from stanchion.common.lm.loading import decoder_blocks, linear_maps, text_config
from stanchion.common.lm.states import catch
from stanchion.common.training import seeded
from stanchion.repair.editing._layer import MOVED, mark
from stanchion.repair.editing._network import Network, as_matrix

_SETTINGS = ("shared_expert_intermediate_size", "intermediate_size", "block_ff_dim", "n_inner")
_BLOCK = 256  # the longest run of weights that quantised formats keep whole


class Growth:
    """Widens every MLP, since a configuration has one size for all. New neurons start at zero.

    While the model is shown as it was, it reads the first part of the widened weights.
    """

    def __init__(self, network: Network, setting: str, own: int | None) -> None:
        self._network, self.setting, self.own = network, setting, own
        self._config, self._maps = text_config(network.model), linear_maps(network.blocks)
        self._sizes = cache(self._sizes_at)
        self._start = own or 4 * network.width  # GPT-2 leaves its usual size unset
        self._step = math.gcd(self._start, _BLOCK)
        self._value = getattr(self._config, setting, None)
        base, wider = self._sizes(own), self._sizes(2 * self._start + 2 * _BLOCK)
        # For each weight that the setting changes, the axis of its neurons.
        self._axes = {k: int(base[k][0] == wider[k][0]) for k in base if base[k] != wider[k]}
        if not self._axes or not all(k.rpartition(".")[0] in self._maps for k in self._axes):
            raise ValueError(f"{setting} must set the size of linear maps alone")
        self._wide = {name: network.blocks.get_parameter(name).data for name in self._axes}
        self._shown = dict(self._wide)

    @classmethod
    def find(cls, network: Network, layers: tuple[int, ...]) -> "Growth | None":
        """The setting that widens these layers' MLPs, if a trial neuron then works as planned."""
        config = text_config(network.model)
        for setting in _SETTINGS:
            if isinstance(own := getattr(config, setting, ""), int | None):
                try:
                    if (growth := cls(network, setting, own))._works(layers):
                        return growth
                except ValueError:
                    continue
        return None

    def reader(self, layer: int) -> str:
        """The name, within a layer, of the map that feeds the neurons' activation."""
        return self._inputs(layer)[0].partition(".")[2]

    def make_room(self, count: int) -> None:
        """For just enough neurons in each layer. If that is another size, all are zero again."""
        ending = f".{self._network.module}.weight"
        value, site = self.own, next(name for name in self._axes if name.endswith(ending))
        while sum(self._sizes(value)[site]) - sum(self._sizes(self.own)[site]) < count:
            value = (value or self._start) + self._step
        if value == self._value:
            return
        self._require_in_place()
        self._value = 0  # no size, until all have the new one
        for name in self._axes:  # one at a time, so that the model is never held twice
            self._wide[name] = self._resized(name, value)
            self._set(name, self._wide[name])
        self._value = value

    def write(self, layer: int, gates: Tensor, ups: Tensor, downs: Tensor) -> None:
        """A row for each neuron, which adds `down` times relu(x·gate), and times x·up if gated."""
        halves = [part for name in self._inputs(layer) for part in self._new(f"{name}.weight")]
        (outputs,) = self._new(f"{layer}.{self._network.module}.weight")
        for place, rows in [*zip(halves, (gates, ups), strict=False), (outputs.T, downs)]:
            place.zero_()[: len(rows)] = rows.to(place)

    def show(self, *, grown: bool) -> None:
        self._require_in_place()
        for name in self._axes:
            self._set(name, self._wide[name] if grown else self._old(name))
        setattr(self._config, self.setting, self._value if grown else self.own)
        mark(self._network.model, is_edited=grown and self._value != self.own)

    def new_weights(self) -> Iterator[Tensor]:
        for name in self._axes if self._value != self.own else ():
            yield from self._new(name)

    def _require_in_place(self) -> None:
        find = self._network.blocks.get_parameter
        if any(find(name).data_ptr() != shown.data_ptr() for name, shown in self._shown.items()):
            raise ValueError(MOVED)

    def _works(self, layers: tuple[int, ...]) -> bool:
        network, layer = self._network, layers[0]
        if not all(f"{k}.{network.module}.weight" in self._axes for k in layers):
            return False
        if any(weight.element_size() < 2 for weight in self._wide.values()):
            return False
        with seeded(0):
            gates, ups = torch.randn(2, 4, network.width)
        sites = [network.blocks[layer].get_submodule(self.reader(layer)), network.site(layer)]
        size = network.key_size(layer)
        try:
            self.make_room(4)
            self.write(layer, 30 * gates, ups / 30, 0 * ups)
            self.show(grown=True)
            caught = catch(network.model, network.trial_inputs(), entering=sites).entering
        finally:
            self.make_room(0)
            self.show(grown=False)
        inputs, keys = (each.flatten(0, -2).float().cpu() for each in caught)
        is_gated = sum(self._parts(name) for name in self._inputs(layer)) == 2
        expected = (inputs @ gates.T).relu() * (inputs @ ups.T if is_gated else 30)
        return bool((keys[:, size : size + 4] - expected).norm() < 0.05 * expected.norm())

    def _sizes_at(self, value: int | None) -> dict[str, tuple[int, ...]]:
        """Of the layers' weights, as transformers would build them from a saved model."""
        model = self._network.model
        config = copy.deepcopy(model.config)
        setattr(config.get_text_config(decoder=True), self.setting, value)
        with torch.device("meta"):
            blocks = decoder_blocks(type(model)(type(config).from_dict(config.to_dict())))
        return {name: tuple(weight.shape) for name, weight in blocks.named_parameters()}

    def _inputs(self, layer: int) -> list[str]:
        site = f"{layer}.{self._network.module}"
        mlp = site.rpartition(".")[0]
        names = (name for name in self._maps if name != site and name.startswith(f"{mlp}."))
        return [name for name in names if f"{name}.weight" in self._axes]

    def _parts(self, name: str) -> int:
        """Two for a gate and its partner in one matrix."""
        return 2 if "gate_up" in name else 1

    def _cut(self, name: str, weight: Tensor) -> list[tuple[Tensor, ...]]:
        """Views of each part's old neurons, and of its new ones."""
        axis, parts = self._axes[name], self._parts(name)
        old = self._sizes(self.own)[name][axis] // parts
        return [part.tensor_split([old], axis) for part in weight.chunk(parts, axis)]

    @torch.inference_mode(False)
    def _old(self, name: str) -> Tensor:
        parts = [old for old, _ in self._cut(name, self._wide[name])]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self._axes[name])

    def _new(self, name: str) -> list[Tensor]:
        """Weights are as (out, in)."""
        module = self._maps[name.rpartition(".")[0]]
        parts = (new for _, new in self._cut(name, self._wide[name]))
        return [as_matrix(module, new) if new.ndim == 2 else new for new in parts]

    @torch.inference_mode(False)
    def _resized(self, name: str, value: int | None) -> Tensor:
        own = self._wide[name]
        wide = own.new_zeros(self._sizes(value)[name])
        for (place, _), (old, _) in zip(self._cut(name, wide), self._cut(name, own), strict=True):
            place.copy_(old)
        return wide

    def _set(self, name: str, weight: Tensor) -> None:
        self._network.blocks.get_parameter(name).data = self._shown[name] = weight
        if weight.ndim == 2:
            module = self._maps[name.rpartition(".")[0]]
            is_linear = isinstance(module, torch.nn.Linear)
            sizes = ("out_features", "in_features") if is_linear else ("nf", "nx")
            vars(module).update(zip(sizes, as_matrix(module, weight).shape, strict=True))
