"""Loading and inspecting Hugging Face models. Calls that differ between versions belong here."""

import inspect
import json
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers.pytorch_utils
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils.hub import has_file
from transformers.utils.peft_utils import find_adapter_config_file

from stanchion._options import DeviceMap
from stanchion.common.training import inference

Model = Any  # a transformers model, perhaps wrapped by peft
Tokenizer = Any

_DTYPES = ("float32", "float64", "float16", "bfloat16")
_MOST_CHARACTERS_PER_TOKEN = 100


def load_model(
    model: str | Path | Model,
    tokenizer: str | Path | Tokenizer | None = None,
    *,
    device: str | torch.device | None = None,
    device_map: DeviceMap = None,
    dtype: str | torch.dtype | None = None,
    auto_class: Any = transformers.AutoModelForCausalLM,
) -> tuple[Model, Tokenizer]:
    """A model by name or folder, on the best device; or a loaded model, as it is.

    The default type is float32 on the CPU, where half precision is slow, and else the checkpoint's.
    """
    if isinstance(model, str | Path):
        name = os.path.expanduser(model)  # noqa: PTH111 (a Path would drop the ./ of a folder)
        model = _whole_model(auto_class, name, device, device_map, dtype)
        # A peft adapter goes by the name of its base model, but may bring its own tokenizer.
        is_adapter = model.name_or_path != name
        if tokenizer is None and is_adapter and has_file(name, "tokenizer_config.json"):
            tokenizer = name
    elif not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise TypeError(
            f"model must be a name, a folder or a transformers model, got {type(model).__name__}"
        )
    elif (device, device_map, dtype) != (None, None, None):
        raise ValueError(
            "device, device_map and dtype are for a model given by name; a loaded one stays as is"
        )
    if tokenizer is None and not model.name_or_path:
        raise ValueError("tokenizer must be given for a model that was not loaded by name")
    if tokenizer is None or isinstance(tokenizer, str | Path):
        name = str(tokenizer or model.name_or_path)
        tokenizer = from_pretrained(transformers.AutoTokenizer, name)
    return model, tokenizer


def load_with_processor(
    model: str | Path,
    auto_class: Any,
    processor_class: Any,
    *,
    device: str | None = None,
    device_map: DeviceMap = None,
) -> tuple[Model, Any]:
    """As `load_model`, for a model that takes images."""
    name = os.path.expanduser(model)  # noqa: PTH111
    try:
        return _whole_model(auto_class, name, device, device_map, None), from_pretrained(
            processor_class, name
        )
    except ImportError as error:
        raise ModuleNotFoundError(
            f"{name!r} needs timm or torchvision; in Stanchion's folder, run: "
            "pip install '.[vision]'"
        ) from error


def _whole_model(
    auto_class: Any,
    name: str,
    device: str | torch.device | None,
    device_map: DeviceMap,
    dtype: str | torch.dtype | None,
) -> Model:
    if device is not None and device_map is not None:
        raise ValueError(
            f"device and device_map exclude each other, got {device!r} and {device_map!r}"
        )
    place, options = choose_device(device), {"use_safetensors": True, "output_loading_info": True}
    targets = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    is_on_cpu = place.type == "cpu" or {*map(str, targets)} <= {"cpu", "disk"}
    dtype = _dtype(dtype) or (torch.float32 if is_on_cpu else "auto")
    if dtype == torch.float64 and place.type == "mps" and not is_on_cpu:
        raise ValueError("dtype must not be float64 on Apple's GPU, which lacks it")
    if auto_class is transformers.AutoModelForCausalLM:
        auto_class = _causal_class(name)
    spill = None if device_map is None else tempfile.TemporaryDirectory(prefix="stanchion-")
    spreading = {"device_map": device_map, "offload_folder": spill.name} if spill else {}
    model, report = from_pretrained(auto_class, name, dtype=dtype, **options, **spreading)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name!r} is not a whole {type(model).__name__}: it lacks {missing[0]}")
    if spill is None:
        return model.to(place)
    weakref.finalize(model, spill.cleanup)
    return model


def _causal_class(name: str) -> Any:
    """Some that also take images, such as Mistral 3, are not listed among the causal models."""
    with suppress(OSError, ValueError, TypeError, AttributeError):  # loading then names the fault
        if adapter := find_adapter_config_file(name):
            name = json.loads(Path(adapter).read_bytes()).get("base_model_name_or_path") or name
        kind = transformers.PreTrainedConfig.get_config_dict(name)[0].get("model_type")
        if (
            kind
            in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        ):
            return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def from_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # a damaged file gives any type, and from tokenizers a bare one
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load the model {name!r}: {reason}") from error


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device must be one that this machine has, got {device!r}") from error


def _dtype(dtype: str | torch.dtype | None) -> Any:
    name = str(dtype).removeprefix("torch.")
    if dtype is not None and name not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, got {dtype!r}")
    return None if dtype is None else getattr(torch, name)


@contextmanager
def without_dropout(model: Model) -> Iterator[None]:
    """For training. Gradient checkpointing and cuDNN's recurrent layers need the training mode."""
    needed = [
        module
        for module in model.modules()
        if getattr(module, "gradient_checkpointing", False) or isinstance(module, torch.nn.RNNBase)
    ]
    modes = {module: module.training for module in needed}
    with inference(model), torch.enable_grad():
        try:
            for module in needed:
                module.training = True
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


def text_config(model: Model) -> Any:
    return model.config.get_text_config(decoder=True)


def input_device(model: Model) -> torch.device:
    """`model.device` is "meta" if the first weights are offloaded."""
    return next((w.device for w in model.parameters() if not w.is_meta), torch.device("cpu"))


def context_length(model: Model) -> int | None:
    config = text_config(model)
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


def is_far_too_long(characters: int, tokens: int | None) -> bool:
    """Asked first, since a tokenizer takes hundreds of bytes of memory for each character."""
    return tokens is not None and characters > _MOST_CHARACTERS_PER_TOKEN * tokens


def decoder_blocks(model: Model) -> torch.nn.ModuleList:
    """The model's stack of layers: the heaviest list with one module per layer."""
    depth = text_config(model).num_hidden_layers
    modules = model.get_decoder().modules()  # not those of a vision tower
    lists = [m for m in modules if isinstance(m, torch.nn.ModuleList) and len(m) == depth]
    if not lists:
        raise ValueError(f"model must hold its {depth} layers in a torch.nn.ModuleList")
    return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))


def cache_argument(model: Model) -> str | None:
    """The name under which the model takes and returns its cache, if it has one."""
    if _has_virtual_tokens(model):
        return None
    inner = next(m for m in model.modules() if isinstance(m, transformers.PreTrainedModel))
    parameters = inspect.signature(inner.forward).parameters
    return next((n for n in ("cache", "past_key_values", "cache_params") if n in parameters), None)


def takes_custom_masks(model: Model) -> bool:
    """Whether all layers are attention that follows a 4-D mask, as far as the model says."""
    kinds = set(getattr(text_config(model), "layer_types", None) or [])
    return (
        kinds <= {"full_attention", "sliding_attention", "chunked_attention"}
        and not _has_virtual_tokens(model)
        and text_config(model)._attn_implementation in ("sdpa", "eager")
        # Models with neither predate such masks, and some add their own.
        and any(
            getattr(model, f"_supports_{what}", False) for what in ("sdpa", "attention_backend")
        )
    )


def _has_virtual_tokens(model: Model) -> bool:
    """peft's prompt tuning, which puts them before the input of every call."""
    return any(each.is_prompt_learning for each in getattr(model, "peft_config", {}).values())


def linear_maps(module: torch.nn.Module) -> dict[str, Any]:
    """By name. GPT-2's are of a class of their own, which stores the transpose."""
    kinds = torch.nn.Linear | transformers.pytorch_utils.Conv1D
    return {name: inner for name, inner in module.named_modules() if isinstance(inner, kinds)}
