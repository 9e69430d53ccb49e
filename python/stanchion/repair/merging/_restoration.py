"""The paper's state: the merged update, from which the tasks' components are recovered."""

import warnings

import numpy as np
import torch
from sklearn.cluster import SpectralClustering
from torch import Tensor

from stanchion.repair.merging._components import Components

_ORTHOGONAL = 1e-4


def flush(tasks: list[Components]) -> dict[str, Tensor]:
    """The update, and its restoration matrices' triangles in the SVD's order and signs."""
    stack = Components.stacked(tasks)
    left, values, right = stack.at(stack.values.argsort(descending=True, stable=True))
    (q, h_left), (z, h_right) = _polar(left), _polar(right)
    signs, (rows, columns) = _signs(q), torch.tril_indices(len(q), len(q))
    flips = signs[rows] * signs[columns]
    state = {
        "update": Components(q, values, z).product(),
        "left": h_left[rows, columns] * flips,
        "right": h_right[rows, columns] * flips,
    }
    if not torch.allclose(restore(state).left, left * signs[:, None], atol=_ORTHOGONAL / 10):
        raise ValueError("its singular values tie, so it cannot be restored")
    return state


def restore(state: dict[str, Tensor]) -> Components:
    count = int((2 * len(state["left"])) ** 0.5)
    q, values, z = torch.linalg.svd(state["update"], full_matrices=False)
    q, values, z = q.T[:count], values[:count], z[:count]
    signs = _signs(q)[:, None]
    left, right = (_symmetric(state[side], count) for side in ("left", "right"))
    return Components(left @ (q * signs), values, right @ (z * signs))


def separate(components: Components) -> list[Components]:
    """One task's vectors are orthogonal to each other, and those of two tasks seldom are."""
    left, _, right = components
    links = ((left @ left.T).abs().maximum((right @ right.T).abs()) < _ORTHOGONAL).numpy()
    graph = links + np.eye(len(links))
    degrees = graph.sum(1) ** 0.5
    spectrum = np.append(np.linalg.eigvalsh(graph / degrees / degrees[:, None])[::-1], 0)
    count = int(np.diff(spectrum).argmin()) + 1
    labels = np.arange(len(graph)) % count
    if 1 < count < len(graph):
        with warnings.catch_warnings(action="ignore"):  # that the graph falls apart, as it should
            labels = SpectralClustering(count, affinity="precomputed", random_state=0).fit_predict(
                graph
            )
    return [components.at(torch.from_numpy(labels == label)) for label in np.unique(labels)]


def _polar(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Q is orthonormal even for nearly dependent rows, which a square stack often has by chance."""
    axes, sizes, directions = torch.linalg.svd(rows, full_matrices=False)
    return axes @ directions, axes * sizes @ axes.T


def _signs(rows: Tensor) -> Tensor:
    return rows.gather(1, rows.abs().argmax(1, keepdim=True))[:, 0].sign()


def _symmetric(triangle: Tensor, count: int) -> Tensor:
    matrix, (rows, columns) = triangle.new_empty(count, count), torch.tril_indices(count, count)
    matrix[rows, columns] = matrix[columns, rows] = triangle
    return matrix
