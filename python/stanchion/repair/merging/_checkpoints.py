"""Saved models and LoRA adapters, read without loading them."""

import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from torch import Tensor
from transformers import AutoTokenizer

from stanchion.common.files.folder import new_folder
from stanchion.common.files.stored import to_json
from stanchion.repair.merging._shards import Shards, write_shards

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER, _ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")
_SIDE_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
_OWN_MODULES = "[0-9]_*/*"  # sentence-transformers' pooling and the like
_NOT_PLAIN_LORA = (
    "use_dora",
    "lora_bias",
    "target_parameters",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
)
# These change the base model's own weights before training.
_NEW_BASES = ("pissa", "olora", "corda", "loftq", "lora_ga")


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


def rows_of(tensors: Mapping[str, Tensor], key: str, rows: slice | None) -> Tensor:
    """On the CPU; with None, the whole tensor."""
    if rows and isinstance(tensors, Checkpoint):
        return tensors._tensors.rows(key, rows)
    return (tensors[key][rows] if rows else tensors[key]).detach().cpu()


def config_of(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return tensors._json("config.json") if isinstance(tensors, Checkpoint) else {}


def lora_of(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return tensors._lora if isinstance(tensors, Checkpoint) else {}


def vocabulary_of(tensors: Mapping[str, Tensor]) -> dict[str, int] | None:
    folder = tensors._folder if isinstance(tensors, Checkpoint) else None
    if folder is None or not any((folder / name).is_file() for name in _TOKENIZER_FILES):
        return None
    return dict(AutoTokenizer.from_pretrained(folder, trust_remote_code=False).get_vocab())


def lora_scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(
        next(alphas, config["lora_alpha"]) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    )


def save_model(
    folder: Path, base: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """The base's configuration and tokenizer are copied as they are."""
    source = base._folder if isinstance(base, Checkpoint) else None
    with new_folder(folder) as draft:
        for pattern in (*_SIDE_FILES, "*.py", _OWN_MODULES):
            for file in source.glob(pattern) if source else ():
                if source and file.is_file() and not file.name.endswith(".index.json"):
                    (draft / file.relative_to(source)).parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, draft / file.relative_to(source))
        files = write_shards(draft, "model", tensors)
        if len(names := set(files.values())) == 1:
            (draft / names.pop()).rename(draft / _WEIGHTS)
        else:
            size = sum((draft / name).stat().st_size for name in names)
            index = {"metadata": {"total_size": size}, "weight_map": files}
            (draft / _INDEX).write_bytes(to_json(index, indent=2))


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
    unusual = [option for option in _NOT_PLAIN_LORA if config.get(option)]
    unusual += [
        start for start in _NEW_BASES if str(config.get("init_lora_weights")).startswith(start)
    ]
    if config.get("peft_type") != "LORA" or unusual:
        raise ValueError(
            f"{source} must be a plain LoRA adapter, got "
            f"{', '.join(unusual) or config.get('peft_type')}; "
            "merge it into its base with peft, and add that"
        )
