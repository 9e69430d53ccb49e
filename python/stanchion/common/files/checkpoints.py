"""The states of models and optimisers, as one safetensors file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from stanchion.common.files.stored import replace_atomically, state_metadata


def save_states(
    path: Path, kind: str, version: int, details: Mapping[str, Any], parts: Mapping[str, Any]
) -> None:
    """Each part has a `state_dict`. `load_state` reads the details back."""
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

    packed = [pack(part.state_dict(), name) for name, part in parts.items()]
    header = {**details, "state": json.dumps(packed, default=lambda number: number.item())}
    with replace_atomically(path) as file:
        file.write(safetensors.torch.save(tensors, state_metadata(kind, version, header)))


def read_states(path: Path, details: Mapping[str, Any]) -> list[Any]:
    """The parts' state dicts, in their order."""
    tensors = safetensors.torch.load_file(path)

    def unpack(packed: dict[str, Any]) -> Any:
        ((kind, content),) = packed.items()
        return {"tensor": tensors.get, "dict": dict, "tuple": tuple}[kind](content)  # type: ignore[operator]

    return list(json.loads(details["state"], object_hook=unpack))


def shapes_of(model: torch.nn.Module) -> dict[str, list[int]]:
    return {key: list(getattr(value, "shape", ())) for key, value in model.state_dict().items()}
