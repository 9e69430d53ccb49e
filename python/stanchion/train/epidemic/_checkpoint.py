"""A node's model and optimiser between two rounds, as one safetensors file."""

from pathlib import Path
from typing import Any

from stanchion.common.files.checkpoints import read_states, require_identity, save_states, shapes_of
from stanchion.common.files.stored import load_state
from stanchion.train.epidemic._node import Node

_KIND, _FORMAT_VERSION = "epidemic checkpoint", 1


def save_checkpoint(path: Path, node: Node, name: str, number: int) -> None:
    details = {"name": name, "round": number, **_identity(node)}
    parts = {"model": node.model, "optimizer": node.optimizer}
    save_states(path, _KIND, _FORMAT_VERSION, details, parts)


def load_checkpoint(path: Path, node: Node, name: str) -> int:
    """Restores the node, and returns the number of its last round."""
    details, _ = load_state(path, _KIND, _FORMAT_VERSION, with_arrays=False)
    if details["name"] != name:
        raise ValueError(f"{path} is the checkpoint of {details['name']}, not of {name}")
    require_identity(path, details, _identity(node))
    model, optimizer = read_states(path, details)
    node.optimizer.load_state_dict(optimizer)
    node.model.load_state_dict(model)
    return int(details["round"])


def _identity(node: Node) -> dict[str, Any]:
    groups = node.optimizer.param_groups
    return {
        "model": shapes_of(node.model),
        "optimizer": [type(node.optimizer).__name__, *(len(group["params"]) for group in groups)],
    }
