"""The one place where a kernel's backend is chosen."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, Literal, TypeVar

from stanchion._arrays import HOST, Placement
from stanchion._options import check_choice

Backend = Literal["auto", "cpu", "cuda", "triton", "reference"]
Implementation = TypeVar("Implementation")


def on_gpu(kernel: str, name: str) -> Callable[..., Any]:
    """A function of `ops._gpu`, which is loaded, with torch, only when it is called."""
    return lambda *args: getattr(import_module(f"stanchion.ops._gpu.{kernel}"), name)(*args)


def choose(
    kernel: str, implementations: Mapping[str, Implementation], backend: str, placement: Placement
) -> tuple[Implementation, Placement]:
    """The implementation, and where it wants its arrays. "auto" goes by the input's device."""
    check_choice("backend", backend, Backend)
    if backend == "auto":
        usable = (
            name
            for name in ("cuda", "triton")
            if placement.is_gpu
            and name in implementations
            and not _obstacle(kernel, name, placement)
        )
        backend = next(usable, "cpu")
    elif backend not in implementations:
        raise RuntimeError(
            f"the {backend} backend of {kernel} is not available; it has: "
            + ", ".join(implementations)
        )
    elif backend in ("cuda", "triton") and (obstacle := _obstacle(kernel, backend, placement)):
        raise RuntimeError(f"the {backend} backend of {kernel} is not available: {obstacle}")
    if backend in ("cpu", "reference"):
        return implementations[backend], HOST
    from stanchion.ops._gpu import devices

    return implementations[backend], Placement(devices.device_for(placement.device))


def _obstacle(kernel: str, backend: str, placement: Placement) -> str | None:
    try:
        from stanchion.ops._gpu import devices
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed; in Stanchion's folder, run: pip install '.[gpu]'"
    return devices.obstacle(kernel, backend, placement.device)
