"""Saved models and LoRA adapters, read without loading them."""

import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from torch import Tensor
from transformers import AutoTokenizer

from stanchion.common.files.stored import digest, to_json
from stanchion.common.lm.loading import from_pretrained
from stanchion.repair.merging._architecture import Architecture
from stanchion.repair.merging._shards import Shards, write_shards

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER, _ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")
_SIDE_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
_OWN_MODULES = "[0-9]_*/*"  # sentence-transformers' pooling and the like
# Any other option may change what an adapter's tensors mean, or the base's own weights.
_UNDERSTOOD = re.compile(
    r"peft_\w+|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode|r|bias"
    r"|lora_(alpha|dropout)|(target|exclude)_modules|target_parameters|modules_to_save|use_rslora"
    r"|use_dora|fan_in_fan_out|init_lora_weights|layers_(to_transform|pattern)|(rank|alpha)_pattern"
    r"|trainable_token_indices|ensure_weight_tying|megatron_core|qalora_group_size"
    r"|(eva|runtime)_config"
)
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_BLOCK_ENTRIES = 2**19  # of an averaged tensor at a time. Stored states depend on it.

Index = slice | int | None  # some rows, one of the stacked experts, or all


class Checkpoint(Mapping[str, Tensor]):
    """A state dict that stays on disk, and is read one tensor at a time.

    Args:
        source: A transformers model's or a peft adapter's folder or name, or a safetensors file.
    """

    def __init__(self, source: str | Path) -> None:
        path = Path(source).expanduser()
        self.source = str(path.resolve()) if path.exists() else str(source)
        path = path if path.exists() else _downloaded(str(source))
        is_whole = path.is_dir() or path.name in (_WEIGHTS, _ADAPTER)
        self._folder = (path if path.is_dir() else path.parent) if is_whole else None
        self._lora = self._json(_ADAPTER_CONFIG)
        if self._lora:
            _require_plain_lora(self.source, self._lora)
        self._tensors = Shards(self._files() if path.is_dir() else [path])

    def __getitem__(self, key: str) -> Tensor:
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @cached_property
    def _architecture(self) -> Architecture | None:
        return Architecture.of(self._folder) if self._folder and config_of(self) else None

    @cached_property
    def _tokenizer(self) -> Any:
        folder = self._folder
        if folder is None or not any((folder / name).is_file() for name in _TOKENIZER_FILES):
            return None
        return from_pretrained(AutoTokenizer, str(folder))

    @cached_property
    def _digest(self) -> str:
        return digest([self._tensors.digest(), self._lora])

    def _files(self) -> list[Path]:
        assert self._folder is not None
        names = set(self._json(_INDEX).get("weight_map", {}).values()) or {_WEIGHTS}
        paths = [self._folder / name for name in ([_ADAPTER] if self._lora else sorted(names))]
        if missing := [path.name for path in paths if not path.is_file()]:
            raise ValueError(
                f"{self.source} must hold {missing[0]}; pickled weights are never read"
            )
        return paths

    def _json(self, name: str) -> dict[str, Any]:
        if self._folder is None or not (path := self._folder / name).is_file():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise ValueError(f"{path} is damaged") from None


def shapes_of(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    if isinstance(tensors, Checkpoint):
        return tensors._tensors.shapes
    return {key: tuple(value.shape) for key, value in tensors.items() if isinstance(value, Tensor)}


def part_of(tensors: Mapping[str, Tensor], key: str, index: Index) -> Tensor:
    """On the CPU."""
    if index is not None and isinstance(tensors, Checkpoint):
        return tensors._tensors.rows(key, index)
    return (tensors[key] if index is None else tensors[key][index]).detach().cpu()


def blocks(shape: tuple[int, ...]) -> list[slice]:
    step = max(1, _BLOCK_ENTRIES // max(1, math.prod(shape[1:])))
    return [
        slice(k, min(k + step, shape[0]))
        for k in range(0, math.prod(shape[:1]) * bool(shape), step)
    ]


def require_unquantised(name: str, tensors: Mapping[str, Tensor]) -> None:
    def is_whole(key: str) -> bool:
        if isinstance(tensors, Checkpoint):
            return tensors._tensors.types[key] in ("F16", "BF16", "F32", "F64")
        return tensors[key].is_floating_point() and tensors[key].element_size() > 1

    weights = (key for key in shapes_of(tensors) if re.search(r"(weight(_packed)?|blocks)$", key))
    if odd := next((key for key in weights if not is_whole(key)), None):
        raise ValueError(
            f"{name} must not be quantised, as its {odd} is; merge in full or half precision, "
            "and quantise the result"
        )


def architecture_of(tensors: Mapping[str, Tensor]) -> Architecture | None:
    return tensors._architecture if isinstance(tensors, Checkpoint) else None


def config_of(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return tensors._json("config.json") if isinstance(tensors, Checkpoint) else {}


def lora_of(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return tensors._lora if isinstance(tensors, Checkpoint) else {}


def tokenizer_of(tensors: Mapping[str, Tensor]) -> Any:
    return tensors._tokenizer if isinstance(tensors, Checkpoint) else None


def write_model(
    folder: Path, base: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """The base's configuration and tokenizer are copied as they are."""
    source = base._folder if isinstance(base, Checkpoint) else None
    for pattern in (*_SIDE_FILES, "*.py", _OWN_MODULES):
        for file in source.glob(pattern) if source else ():
            if source and file.is_file() and not file.name.endswith(".index.json"):
                (folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, folder / file.relative_to(source))
    files = write_shards(folder, "model", tensors)
    if len(names := set(files.values())) == 1:
        (folder / names.pop()).rename(folder / _WEIGHTS)
    else:
        size = sum((folder / name).stat().st_size for name in names)
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / _INDEX).write_bytes(to_json(index, indent=2))


def _downloaded(name: str) -> Path:
    try:
        patterns = ["model*.safetensors", f"{_OWN_MODULES}.safetensors", _ADAPTER, *_SIDE_FILES]
        return Path(snapshot_download(name, allow_patterns=patterns))
    except (OSError, HFValidationError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{name} is no file or folder, and cannot be downloaded: {reason}"
        ) from None


def _require_plain_lora(source: str, config: dict[str, Any]) -> None:
    unusual = [name for name, value in config.items() if value and not _UNDERSTOOD.fullmatch(name)]
    if (start := str(config.get("init_lora_weights", True)).lower()) not in _PLAIN_STARTS:
        unusual.append(start)
    if (kind := config.get("peft_type")) != "LORA" or unusual:
        raise ValueError(
            f"{source} must be a plain LoRA or DoRA adapter, got "
            f"{', '.join(unusual) if kind == 'LORA' else kind}; "
            "merge it into its base with peft, and add that"
        )
