"""The one place where a kernel's backend is chosen."""

from collections.abc import Mapping
from typing import Literal, TypeVar, get_args

Backend = Literal["auto", "cpu", "cuda", "triton", "reference"]
Implementation = TypeVar("Implementation")


def choose(
    kernel: str, implementations: Mapping[str, Implementation], backend: str, device_type: str
) -> Implementation:
    """The named backend, or for "auto" the one for the input's device, or else the CPU's."""
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {', '.join(get_args(Backend))}, got {backend!r}")
    if backend == "auto":
        backend = device_type if device_type in implementations else "cpu"
    if backend not in implementations:
        raise RuntimeError(
            f"the {backend} backend of {kernel} is not available; "
            f"this build has: {', '.join(implementations)}"
        )
    return implementations[backend]
