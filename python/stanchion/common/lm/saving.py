"""Saving a changed model whole, and in its checkpoint's type though it ran in a wider one."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from stanchion.common.lm.loading import Model, Tokenizer, load_model


def load_whole(name: str | Path, **options: Any) -> tuple[Model, Tokenizer]:
    """With any tower for images, which a causal model's class would drop from what is saved."""
    has_tower = "vision_config" in _config_of(name)
    auto_class = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    return load_model(name, auto_class=auto_class, **options)


def _config_of(name: str | Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):  # loading names the fault
        path = os.path.expanduser(name)  # noqa: PTH111 (a Path would drop the ./ of a folder)
        return dict(PreTrainedConfig.get_config_dict(path)[0])
    return {}


def narrower_type(name: str | Path, model: Model) -> str | None:
    """The half precision of the checkpoint, if `model` was widened from that."""
    configs = (config := _config_of(name)), config.get("text_config") or {}
    stored = next(filter(None, (c.get(k) for c in configs for k in ("dtype", "torch_dtype"))), None)
    return stored if stored in ("bfloat16", "float16") and model.dtype.itemsize > 2 else None


def save_model(model: Model, tokenizer: Tokenizer, folder: Path, dtype: str | None) -> None:
    """Each weight that `dtype` holds exactly is saved in it. The model is as it was afterwards."""
    own = {weight: weight.data for weight in model.parameters()}
    try:
        for weight, values in own.items() if dtype else ():
            if torch.equal((narrow := values.to(getattr(torch, str(dtype)))).to(values), values):
                weight.data = narrow
        model.save_pretrained(folder, max_shard_size="1000GB")  # one file, so one rename
    finally:
        for weight, values in own.items():
            weight.data = values
        model.config.dtype = model.dtype
    if dtype:
        config = AutoConfig.from_pretrained(folder)
        for each in (config, *(getattr(config, name, None) for name in config.sub_configs)):
            if each is not None:
                each.dtype = dtype
        config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
