"""A node's model and optimiser between two rounds, as one safetensors file."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from stanchion.common.stored import load_state, replace_atomically, state_metadata
from stanchion.train.epidemic._node import Node

_KIND, _FORMAT_VERSION = "epidemic checkpoint", 1


def save_checkpoint(path: Path, node: Node, name: str, number: int) -> None:
    tensors: dict[str, torch.Tensor] = {}

    def pack(value: Any, key: str) -> Any:
        if isinstance(value, torch.Tensor):
            # A copy, because tied weights share memory, which safetensors refuses.
            tensors[key] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            return {"tensor": key}
        if isinstance(value, dict):  # JSON's own keys cannot be integers
            return {"dict": [[k, pack(item, f"{key}.{k}")] for k, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [pack(item, f"{key}.{k}") for k, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        return value

    parts = [pack(node.model.state_dict(), "model"), pack(node.optimizer.state_dict(), "optimizer")]
    details = {"name": name, "round": number, **_identity(node)}
    details["state"] = json.dumps(parts, default=lambda number: number.item())
    with replace_atomically(path) as file:
        file.write(safetensors.torch.save(tensors, state_metadata(_KIND, _FORMAT_VERSION, details)))


def load_checkpoint(path: Path, node: Node, name: str) -> int:
    """Restores the node, and returns the number of its last round."""
    details, _ = load_state(path, _KIND, _FORMAT_VERSION, with_arrays=False)
    if details["name"] != name:
        raise ValueError(f"{path} is the checkpoint of {details['name']}, not of {name}")
    for part, value in _identity(node).items():
        if details[part] != value:
            raise ValueError(f"{path} is the checkpoint of another {part}")
    tensors = safetensors.torch.load_file(path)

    def unpack(packed: dict[str, Any]) -> Any:
        ((kind, content),) = packed.items()
        return {"tensor": tensors.get, "dict": dict, "tuple": tuple}[kind](content)  # type: ignore[operator]

    model, optimizer = json.loads(details["state"], object_hook=unpack)
    node.optimizer.load_state_dict(optimizer)
    node.model.load_state_dict(model)
    return int(details["round"])


def _identity(node: Node) -> dict[str, Any]:
    state, groups = node.model.state_dict(), node.optimizer.param_groups
    return {
        "model": {key: list(getattr(value, "shape", ())) for key, value in state.items()},
        "optimizer": [type(node.optimizer).__name__, *(len(group["params"]) for group in groups)],
    }
