"""Linear layers through oneDNN, while a model in float32 reads on a CPU.

torch gives them to MKL, which is slow for a few rows, and leaves out AVX-512 on AMD's chips.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LEAST_WEIGHTS = 2**17  # below this, the longer way to the product costs more than it saves
_FEW_ROWS = 32  # up to here, it is quicker with the two sides exchanged
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def quick_products(device: torch.device) -> AbstractContextManager[Any]:
    """It holds for this thread alone, and leaves the model as it is."""
    is_there = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    is_wanted = device.type == "cpu" and is_there and is_plain and torch.backends.mkldnn.enabled
    return _Products() if is_wanted else nullcontext()


class _Products(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.nn.functional.linear and not kwargs and _suit(*args):
            return _linear(*args)
        # GPT-2's layers, whose weights lie the other way. With AVX2 alone, MKL is ahead there.
        is_layer = func is torch.addmm and not kwargs and _HAS_AVX512 and len(args) == 3
        if is_layer and _suit(args[1], args[2], args[0]) and args[0].shape == args[2].shape[1:]:
            return _linear(args[1], args[2].T, args[0])
        return func(*args, **kwargs or {})


def _suit(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    are_plain = all(
        type(each) in (Tensor, torch.nn.Parameter) and each.dtype == torch.float32 and each.is_cpu
        for each in (inputs, weight, bias)
        if each is not None
    )
    is_large = weight.ndim == 2 and weight.numel() >= _LEAST_WEIGHTS and inputs.numel() > 0
    return are_plain and is_large and weight.is_contiguous() and not torch.is_grad_enabled()


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows, multiply = inputs.reshape(-1, inputs.shape[-1]), torch.ops.mkldnn._linear_pointwise
    if len(rows) <= _FEW_ROWS and bias is None:
        result: Tensor = multiply(weight, rows.contiguous(), None, "none", [], "").T.contiguous()
    else:
        result = multiply(rows, weight, bias, "none", [], "")
    return result.view(*inputs.shape[:-1], -1)
