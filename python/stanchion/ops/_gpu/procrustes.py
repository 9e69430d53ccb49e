"""Procrustes maps from Triton's cross-covariances."""

import torch
import triton

from stanchion._triton.procrustes import cross_covariances
from stanchion.ops._gpu.devices import launch_cuda, launch_triton

_JACOBI_COLUMNS = 32
_PART_ROWS = 4096
_PARTIAL_SUMS = 2**26  # that are held at once for a single problem


def with_cuda(
    source: torch.Tensor, target: torch.Tensor, proper: bool
) -> tuple[torch.Tensor, bool]:
    if max(source.shape[2], target.shape[2]) > _JACOBI_COLUMNS:
        return with_triton(source, target, proper)
    products = _products(source, target)
    maps, is_off = torch.empty_like(products), products.new_zeros(1, dtype=torch.int32)
    tolerance = 1e-8 if source.dtype == torch.float32 else 2e-15
    launch_cuda("polar", [products, maps, is_off], *products.shape, tolerance, proper)
    return maps.to(source.dtype), not is_off.item()


def with_triton(
    source: torch.Tensor, target: torch.Tensor, proper: bool
) -> tuple[torch.Tensor, bool]:
    products = _products(source, target)
    largest = products.abs().amax((1, 2), keepdim=True)
    is_in_range = (largest > 1e-250) & (largest < 1e300)
    scaled = torch.where(is_in_range, products / largest, 0)
    # torch's default on a GPU is cuSOLVER's Jacobi method, which loses digits on large matrices.
    is_large = scaled.is_cuda and max(scaled.shape[1:]) > _JACOBI_COLUMNS
    u, _, vt = torch.linalg.svd(scaled, full_matrices=False, driver="gesvd" if is_large else None)
    if proper:
        u[:, :, -1] *= torch.linalg.det(u @ vt).sign()[:, None]
    maps = u @ vt
    maps = 1.5 * maps - 0.5 * _cubed(maps)  # a Newton step towards orthogonality
    return maps.to(source.dtype), bool(is_in_range.all())


def _cubed(maps: torch.Tensor) -> torch.Tensor:
    return maps @ (maps.mT @ maps) if maps.shape[1] > maps.shape[2] else maps @ maps.mT @ maps


def _products(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    count, rows, a, b = *source.shape, target.shape[2]
    # Parts of the rows give a long problem enough programs.
    part_rows = max(_PART_ROWS, triton.next_power_of_2(rows * a * b // _PARTIAL_SUMS))
    parts, tile = triton.cdiv(rows, part_rows), min(64, max(16, triton.next_power_of_2(max(a, b))))
    products = source.new_empty((count, parts, a, b), dtype=torch.float64)
    programs = count * parts * triton.cdiv(a, tile) * triton.cdiv(b, tile)
    tuning = {"PART_ROWS": part_rows, "TILE": tile, "DEPTH": 32, "num_warps": min(4, tile // 8)}
    launch_triton(
        cross_covariances, programs, source, target, products, rows, parts, a, b, **tuning
    )
    return products.sum(1) if parts > 1 else products[:, 0]
