"""A stand-in for a GPU, so that the code around the kernels runs where there is none.

Tensors stay in the host's memory, but say that they are on the GPU and keep its rules: they do not
mix with the host's, and NumPy cannot read them. It shows nothing about streams or speed.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "type_as"}


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _is_there(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), "is_on_gpu")


def _put_there(result):
    for tensor in _tensors(result):
        tensor.untyped_storage().is_on_gpu = True
    return result


def _moved(tensor, device, copy=False):
    is_wanted = torch.device(device).type != "cpu"
    tensor = tensor.clone() if copy or is_wanted != _is_there(tensor) else tensor
    return _put_there(tensor) if is_wanted else tensor


def _to(tensor, *args, copy=False, **options):
    if args and isinstance(other := args[0], torch.Tensor):
        args = GPU if _is_there(other) else CPU, other.dtype
    device, dtype, *_ = torch._C._nn._parse_to(*args, **options)
    return _moved(tensor.to(dtype or tensor.dtype), device or _where(tensor), copy)


def _where(tensor):
    return GPU if _is_there(tensor) else CPU


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        options, name = dict(kwargs or {}), function.__name__
        if name == "__get__" and function.__self__ is torch.Tensor.device:
            return _where(args[0])
        if name == "__get__" and function.__self__ is torch.Tensor.is_cpu:
            return not _is_there(args[0])
        if name == "__get__" and function.__self__ is torch.Tensor.is_cuda:
            return _is_there(args[0])
        if name in ("to", "cpu", "cuda"):
            return _to(*args, **options) if name == "to" else _moved(args[0], name)
        if name == "pin_memory":
            return args[0]
        if name in ("numpy", "__array__") and _is_there(args[0]):
            if not options.get("force"):
                raise TypeError("NumPy cannot read a tensor on the GPU")
            return function(*args, **options).copy()
        if (device := options.get("device")) is not None and torch.device(device).type != "meta":
            return _moved(function(*args, **options | {"device": CPU}), device)

        options.pop("driver", None)  # of an SVD, which the CPU refuses
        inputs = _tensors(args, options)
        if name == "grad":  # each gradient lies where its input does
            inputs = _tensors(args[1])
        if name in ("__getitem__", "__setitem__") and _is_there(args[0]):
            inputs = [args[0], *(value for value in args[2:] if isinstance(value, torch.Tensor))]
        is_there = any(map(_is_there, inputs))
        if is_there and name not in _MAY_MIX and any(t.ndim and not _is_there(t) for t in inputs):
            raise RuntimeError(f"{name} got tensors on the GPU and on the host")
        result = function(*args, **options)
        return _put_there(result) if is_there and name != "copy_" else result


def install(patch, cuda_module):
    """Makes torch report a GPU, whose kernels are the interpreter's and those of `cuda_module`."""
    from triton.runtime.interpreter import InterpretedFunction

    from stanchion.ops._gpu import devices

    interpret = InterpretedFunction.run

    def run(kernel, *args, **options):
        assert all(map(_is_there, _tensors(args))), "a kernel got a tensor on the host"
        with torch._C.DisableTorchFunction():
            return interpret(kernel, *args, **options)

    def address(tensor):
        assert _is_there(tensor), "a kernel got a tensor on the host"
        assert tensor.is_contiguous()
        return tensor.data_ptr()

    cuda = SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: 0,
        get_device_capability=lambda _: (9, 0),
        device=nullcontext,
        current_stream=lambda _: SimpleNamespace(cuda_stream=0, synchronize=lambda: None),
    )
    patch.setattr(devices, "cuda", cuda)
    patch.setattr(devices, "_cuda_module", lambda: cuda_module)
    patch.setattr(devices, "_address", address)
    patch.setattr(InterpretedFunction, "run", run)
    patch.setattr(torch.cuda, "synchronize", lambda _: None)
    patch.setattr(torch.cuda, "mem_get_info", lambda _: (2**36, 2**36))
    patch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    patch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    patch.setattr(torch.cuda, "default_generators", [torch.Generator()])
    patch.setattr(torch.cuda, "get_rng_state", lambda _: torch.zeros(0))
    patch.setattr(torch.cuda, "set_rng_state", lambda *_: None)
