"""From the caller's arrays or tensors to what kernels and methods read, and back."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = Any  # a NumPy array, a torch tensor, or what np.asarray reads
FloatArray = NDArray[np.floating[Any]]
Floats = NDArray[np.float64]
Labels = NDArray[np.bool_]

MAX_POINTS = 16_384  # two such clouds need a cost matrix of 2 GiB
_KERNEL_TYPES = (np.dtype(np.float32), np.dtype(np.float64))


def _is_tensor(value: object) -> bool:
    # A tensor can exist only once torch is loaded, so there is no need to load it.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@dataclass(frozen=True)
class Placement:
    """Where arrays live: the input and so the result, or those that a backend works on."""

    device: Any = None  # a torch device, or None for NumPy

    @classmethod
    def of(cls, name: str, values: list[Array]) -> "Placement":
        """Tensors decide it, and must share a device."""
        devices = {v.device for v in values if type(v) is not np.ndarray and _is_tensor(v)}
        if len(devices) > 1:
            raise ValueError(f"{name} must be on one device, got {sorted(map(str, devices))}")
        return cls(*devices)

    @property
    def is_gpu(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    @property
    def gpu_or_host(self) -> "Placement":
        """For work that NumPy does unless the input is on a GPU."""
        return self if self.is_gpu else HOST

    def place(self, array: Array) -> Array:
        """The same values here, copied only if they are elsewhere."""
        if self.device is None:
            return array if type(array) is np.ndarray else array.numpy(force=True)
        if isinstance(array, np.ndarray):
            writable = array if array.flags.writeable else array.copy()  # torch insists
            array = sys.modules["torch"].from_numpy(writable)
        is_too_wide = self.device.type == "mps" and array.is_floating_point() and array.itemsize > 4
        return (array.float() if is_too_wide else array).to(self.device)  # Apple's has no float64

    def floats(self, name: str, value: Array) -> Array:
        """As `as_floats`, but here."""
        if self.device is None:
            return as_floats(name, value)
        if not _is_tensor(value) or value.is_complex():
            # NumPy calls one row contiguous even if it was read backwards.
            array = as_floats(name, value)
            return self.place(array if min(array.strides, default=0) >= 0 else array.copy())
        is_narrow = value.is_floating_point() and value.element_size() <= 4
        tensor = value.detach().to(self.device)
        return (tensor.float() if is_narrow else tensor.double()).contiguous()


HOST = Placement()


def library_of(array: Array) -> Any:
    """NumPy or torch, for the functions that they spell alike."""
    return sys.modules["torch"] if _is_tensor(array) else np


def as_doubles(array: Array) -> Array:
    return array.double() if _is_tensor(array) else array.astype(np.float64, copy=False)


def as_floats(name: str, value: Array) -> FloatArray:
    """Contiguous float32 or float64, copied only if it has to be.

    Half precision becomes float32; integers and booleans become float64.
    """
    if type(value) is not np.ndarray:
        value = _as_numpy(name, value)
    array: FloatArray = value
    if array.dtype in _KERNEL_TYPES and (flags := array.flags).c_contiguous and flags.aligned:
        return array
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    is_narrow = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    return np.array(array, dtype=np.float32 if is_narrow else np.float64, order="C")


def checked_clouds(name: str, values: list[Array], work: Placement = HOST) -> list[Array]:
    clouds: list[Array] = []
    for index, value in enumerate(values):
        cloud_name = f"{name}[{index}]"
        cloud = work.floats(cloud_name, value)
        shape = tuple(cloud.shape)
        if 0 in shape:
            raise ValueError(f"{cloud_name} must not be empty, got shape {shape}")
        if len(shape) != 2:
            raise ValueError(f"{cloud_name} must have shape (points, width), got {shape}")
        if shape[0] > MAX_POINTS:
            raise ValueError(
                f"{cloud_name} must have at most {MAX_POINTS:,} points, got {shape[0]:,}"
            )
        if clouds and shape[1] != clouds[0].shape[1]:
            raise ValueError(
                f"{cloud_name} must have the width of {name}[0], {clouds[0].shape[1]}, "
                f"got {shape[1]}"
            )
        clouds.append(cloud)
    if len({cloud.itemsize for cloud in clouds}) > 1:
        return [as_doubles(cloud) for cloud in clouds]
    return clouds


def require_finite(name: str, matrix: Array) -> None:
    if not library_of(matrix).isfinite(matrix).all():
        matrix = HOST.place(matrix)
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        value = matrix[row, column]
        raise ValueError(f"{name} must be finite, got {value} at row {row}, column {column}")


def _as_numpy(name: str, value: Array) -> NDArray[Any]:
    if _is_tensor(value):
        # NumPy has no bfloat16 or float8.
        is_half = value.is_floating_point() and value.element_size() < 4
        return np.asarray((value.float() if is_half else value).numpy(force=True))
    if np.ma.is_masked(value):
        raise ValueError(f"{name} must have no masked entries, got {value.mask.sum()}")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from error


def as_array(name: str, values: Any, shape: tuple[int, ...] | None = None) -> Floats:
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers: {error}") from None
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array


def as_finite(name: str, values: Any, shape: tuple[int, ...] | None = None) -> Floats:
    array = as_array(name, values, shape)
    if not (is_finite := np.isfinite(array)).all():
        place = np.argwhere(~is_finite)[0].tolist()
        raise ValueError(f"{name} must be finite, got {array[tuple(place)]} at {place}")
    return array
