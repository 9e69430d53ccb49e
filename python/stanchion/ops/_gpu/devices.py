"""What a device can run, and launches on the caller's device and stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import cuda

_HAVE_CUDA_STAGES = ("wasserstein", "procrustes", "scheduler")
_OLDEST_CHIP = (8, 0)


def device_for(given: torch.device | None) -> torch.device:
    """The input's GPU, or the current one. Without any, the CPU, for Triton's interpreter."""
    if given is not None and given.type == "cuda":
        return given
    if cuda.is_available():
        return torch.device("cuda", cuda.current_device())
    return torch.device("cpu")


def obstacle(kernel: str, backend: str, given: torch.device | None) -> str | None:
    """Why the backend cannot run, if so."""
    if kernel != "scheduler" and not _has_triton():
        return "triton is not installed; in Stanchion's folder, run: pip install '.[gpu]'"
    device = device_for(given)
    if device.type != "cuda":
        if backend == "cuda":
            return "torch finds no GPU"
        return None if _is_interpreted() else "torch finds no GPU, and TRITON_INTERPRET is not 1"
    if torch.version.hip or cuda.get_device_capability(device) < _OLDEST_CHIP:
        return "it needs an NVIDIA GPU of compute capability 8.0 or above"
    if kernel != "scheduler" and (failure := _triton_failure()):
        return f"Triton cannot start: {failure}"
    if backend == "cuda" and kernel in _HAVE_CUDA_STAGES:
        if (module := _cuda_module()) is None:
            return "nvcc was not found when Stanchion was installed"
        with cuda.device(device):
            if not module.runs_on(device.index):
                return "the driver is too old for this build, or the build has no code for this GPU"
    return None


def launch_triton(kernel: Any, programs: int, *arguments: Any, **constants: int) -> None:
    """The first argument is a tensor, whose device decides."""
    if programs:
        # The interpreter computes in NumPy, which would warn of what the kernels contain.
        with _current(arguments[0].device), np.errstate(all="ignore"):
            kernel[(programs,)](*arguments, **constants, enable_fp_fusion=True)


def launch_cuda(name: str, tensors: list[Any], *numbers: float) -> None:
    """The tensors are contiguous, and all but the first may be None."""
    device, addresses = tensors[0].device, [0 if t is None else _address(t) for t in tensors]
    with _current(device):
        stream = cuda.current_stream(device).cuda_stream
        getattr(_cuda_module(), name)(device.index, stream, *addresses, *numbers)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        cuda.current_stream(device).synchronize()


def upload(array: Any, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(device)


def _address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr()


@contextmanager
def _current(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    with cuda.device(device):
        yield


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


@cache
def _triton_failure() -> str | None:
    """Triton builds its launcher at first use, which needs a C compiler and Python's headers."""
    try:
        if not _is_interpreted():
            import_module("triton").runtime.driver.active.get_current_device()
    except Exception as error:  # of several kinds, by what is missing
        return str(error)
    return None


def _is_interpreted() -> bool:
    return bool(import_module("triton").knobs.runtime.interpret)


@cache
def _cuda_module() -> Any:
    return import_module("stanchion._cuda") if find_spec("stanchion._cuda") else None
