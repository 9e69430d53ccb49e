"""Wasserstein matrices from Triton's costs. Python's time per cloud matters here."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from stanchion import _cpu
from stanchion._arrays import MAX_POINTS, Array, Placement, checked_clouds, require_finite
from stanchion._triton.wasserstein import fill_costs
from stanchion.ops._clouds import Namer, too_far_apart
from stanchion.ops._gpu.devices import launch_cuda, launch_triton, upload

MOST_POINTS = 1024  # of a cloud; a pair with a larger one is the CPU's
_COSTS_AT_ONCE = 2**26  # 640 MiB, with the flows
_TILE, _SQUARES_AT_ONCE = 32, 2**26
_ACCURACY = {torch.float32: 1e-7, torch.float64: 1e-11}

Solver = Callable[[torch.Tensor, Any, torch.Tensor, int, torch.dtype], torch.Tensor]


def _solve_on_gpu(
    costs: torch.Tensor, pairs: Any, table: torch.Tensor, p: int, dtype: torch.dtype
) -> torch.Tensor:
    flows, distances = torch.empty_like(costs, dtype=torch.int16), costs.new_empty(len(pairs))
    sizes = len(pairs), int(pairs[:, 1].max()), int(pairs[:, 3].max())
    launch_cuda("transport", [table, costs, flows, distances], *sizes, p, _ACCURACY[dtype])
    return distances


def _solve_on_cpu(
    costs: torch.Tensor, pairs: Any, _: torch.Tensor, p: int, dtype: torch.dtype
) -> torch.Tensor:
    shapes = np.ascontiguousarray(pairs[:, [1, 3]], np.int32)
    found = _cpu.wasserstein_from_costs(costs.numpy(force=True), shapes, p, dtype == torch.float64)
    return upload(found, costs.device)


def _matrices(
    solver: Solver, groups: list[list[Array]], p: int, work: Placement, name_of: Namer
) -> list[torch.Tensor]:
    if (sizes := _sizes_if_alike(list(chain.from_iterable(groups)), work.device)) is not None:
        return _of_one_kind(solver, groups, sizes, p, name_of)
    groups = [checked_clouds(name_of(k), clouds, work) for k, clouds in enumerate(groups)]
    results = [torch.empty(0, 0, dtype=torch.float64, device=work.device)] * len(groups)
    kinds = defaultdict(list)
    for k, clouds in enumerate(groups):
        if clouds:
            kinds[clouds[0].shape[1], clouds[0].dtype].append(k)
    for numbers in kinds.values():
        chosen, names = [groups[k] for k in numbers], [name_of(k) for k in numbers]
        sizes = np.array([len(cloud) for clouds in chosen for cloud in clouds])
        matrices = _of_one_kind(solver, chosen, sizes, p, names.__getitem__)
        for k, matrix in zip(numbers, matrices, strict=True):
            results[k] = matrix
    return results


with_cuda, with_triton = partial(_matrices, _solve_on_gpu), partial(_matrices, _solve_on_cpu)


def _sizes_if_alike(clouds: list[Array], device: torch.device) -> Any:
    """Their sizes, if all are valid, in place, and of one width and type. Else None."""
    if set(map(type, clouds)) != {torch.Tensor}:
        return None
    kinds = set(map(attrgetter("device", "dtype", "ndim"), clouds))
    if len(kinds) > 1 or kinds.pop() != (device, clouds[0].dtype, 2):
        return None
    shapes = chain.from_iterable(map(attrgetter("shape"), clouds))
    sizes, widths = np.fromiter(shapes, np.int64, 2 * len(clouds)).reshape(-1, 2).T
    is_valid = 0 < sizes.min() <= sizes.max() <= MAX_POINTS and 0 < widths.min() == widths.max()
    return sizes if is_valid and clouds[0].is_floating_point() else None


@torch.no_grad()
def _of_one_kind(
    solver: Solver, groups: list[list[torch.Tensor]], sizes: Any, p: int, name_of: Namer
) -> list[torch.Tensor]:
    clouds = list(chain.from_iterable(groups))
    with torch.autocast(clouds[0].device.type, enabled=False):
        points = torch.cat(clouds).contiguous()
    points = points if points.dtype == torch.float64 else points.float()
    if not torch.stack(points.aminmax()).isfinite().all():
        for k, group in enumerate(groups):
            for index, cloud in enumerate(group):
                require_finite(f"{name_of(k)}[{index}]", cloud.double())

    # Groups of one length share a tensor, from which their matrices are cut at once.
    counts = np.fromiter(map(len, groups), np.int64, len(groups))
    firsts = counts.cumsum() - counts
    classes = [
        (count, np.flatnonzero(counts == count), *np.triu_indices(count, 1))
        for count in np.unique(counts).tolist()
    ]
    left = np.concatenate([(firsts[members, None] + i).ravel() for _, members, i, _ in classes])
    right = np.concatenate([(firsts[members, None] + j).ravel() for _, members, _, j in classes])
    distances = _distances(solver, points, sizes, left, right, p).to(points.dtype)

    is_finite, results = bool(distances.isfinite().all()), [points] * len(groups)
    parts = distances.split([len(members) * len(i) for _, members, i, _ in classes])
    for (count, members, i, _), part in zip(classes, parts, strict=True):
        matrices = points.new_zeros(len(members), count, count)
        rows, columns = torch.triu_indices(count, count, 1, device=points.device)
        matrices[:, rows, columns] = matrices[:, columns, rows] = part.view(len(members), len(i))
        for k, matrix in zip(members.tolist(), matrices.unbind(), strict=True):
            if not is_finite and not matrix.isfinite().all():
                raise too_far_apart(name_of(k), points.dtype)
            results[k] = matrix
    return results


def _distances(
    solver: Solver, points: torch.Tensor, sizes: Any, left: Any, right: Any, p: int
) -> torch.Tensor:
    device, width, starts = points.device, points.shape[1], sizes.cumsum() - sizes
    distances = torch.full((len(left),), torch.nan, dtype=torch.float64, device=device)
    fitting = np.flatnonzero(np.maximum(sizes[left], sizes[right]) <= MOST_POINTS)
    i, j = left[fitting], right[fitting]
    blocks = points.split(max(1, _SQUARES_AT_ONCE // width))
    squares = (
        torch.cat([torch.linalg.vector_norm(b, dim=1, dtype=torch.float64) for b in blocks]) ** 2
    )
    areas = sizes[i] * sizes[j]
    pairs = np.column_stack([starts[i], sizes[i], starts[j], sizes[j], areas.cumsum() - areas])
    bounds = pairs[:, 4].searchsorted(np.arange(_COSTS_AT_ONCE, areas.sum(), _COSTS_AT_ONCE))
    for numbers, part in zip(np.split(fitting, bounds), np.split(pairs, bounds), strict=True):
        if len(part):
            part[:, 4] -= part[0, 4]
            costs = distances.new_empty(int(part[-1, 4] + part[-1, 1] * part[-1, 3]))
            table = upload(part, device)
            strips = -(-int(part[:, 1].max()) // _TILE)
            arguments = points, squares, table, costs, width, strips
            launch_triton(fill_costs, len(part) * strips, *arguments, P=p, TILE=_TILE, DEPTH=16)
            distances[upload(numbers, device)] = solver(costs, part, table, p, points.dtype)

    # What is left is too large, or has a range of costs that only the CPU's solver can refine.
    (unsolved,) = distances.isnan().nonzero(as_tuple=True)
    if len(numbers := unsolved.numpy(force=True)):
        wanted = np.column_stack([left[numbers], right[numbers]])
        clouds = {
            k: points[starts[k] : starts[k] + sizes[k]].numpy(force=True) for k in np.unique(wanted)
        }
        found = _cpu.wasserstein_matrices([[clouds[a], clouds[b]] for a, b in wanted], p)
        distances[unsolved] = upload([matrix[0, 1] for matrix in found], device)
    return distances
