"""A node's model and optimiser between two rounds, as one safetensors file."""

from pathlib import Path
from typing import Any

from torch.utils.data import Subset, TensorDataset

from stanchion.common.disjoint import digest_of
from stanchion.common.files.checkpoints import read_states, save_states, shapes_of
from stanchion.common.files.stored import digest, load_state, require_identity
from stanchion.train.epidemic._node import Node
from stanchion.train.epidemic._plan import Plan

_KIND, _FORMAT_VERSION = "epidemic checkpoint", 1


def run_of(node: Node, plan: Plan, rule: str, version: str | None) -> dict[str, str]:
    """What a checkpoint must share with the node as it was built, by its name in a refusal."""
    groups = [{k: v for k, v in g.items() if k != "params"} for g in node.optimizer.param_groups]
    return {
        "version of the app": digest(version),
        "learning rate or other setting of the optimizer": digest([groups, node.local_steps]),
        "set of data": _data_digest(node.data),
        "network or rule": digest([plan.nodes, plan.faulty, rule]),
    }


def save_checkpoint(path: Path, node: Node, name: str, number: int, run: dict[str, str]) -> None:
    details = {"name": name, "round": number, **_identity(node), **run}
    parts = {"model": node.model, "optimizer": node.optimizer}
    save_states(path, _KIND, _FORMAT_VERSION, details, parts)


def load_checkpoint(path: Path, node: Node, name: str, run: dict[str, str]) -> int:
    """Restores the node, and returns the number of its last round."""
    details, _ = load_state(path, _KIND, _FORMAT_VERSION, with_arrays=False)
    if details["name"] != name:
        raise ValueError(f"{path} is the checkpoint of {details['name']}, not of {name}")
    require_identity(path, details, _identity(node))
    require_identity(path, details, {part: run[part] for part in run if part in details})
    model, optimizer = read_states(path, details)
    node.optimizer.load_state_dict(optimizer)
    node.model.load_state_dict(model)
    return int(details["round"])


def _data_digest(data: Any) -> str:
    """Of batches in a list, or of a DataLoader's tensors. Other data may differ at each reading."""
    rows, chosen = getattr(data, "dataset", data), getattr(data, "batch_size", None)
    described: list[Any] = [chosen]
    while isinstance(rows, Subset):
        described.append([*map(int, rows.indices)])
        rows = rows.dataset
    held = rows.tensors if isinstance(rows, TensorDataset) else rows
    return digest_of([described, *(held if isinstance(held, list | tuple) else ())])


def _identity(node: Node) -> dict[str, Any]:
    groups = node.optimizer.param_groups
    return {
        "model": shapes_of(node.model),
        "optimizer": [type(node.optimizer).__name__, *(len(group["params"]) for group in groups)],
    }
