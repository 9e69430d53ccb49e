"""An embedding upgrade from files to a file, against NumPy with SciPy's Procrustes."""

import tempfile
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.linalg import orthogonal_procrustes

from bench import procrustes
from bench.contest import Contest, Result, hold
from stanchion.serve.embeddings import Adapter

PACKAGES = ("numpy", "scipy")
ROWS, WIDTH = 200_000, 512


def run(_: Namespace) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        yield hold(partial(contest, Path(folder), ROWS, WIDTH), also_on_one_thread=False)


def contest(folder: Path, rows: int, width: int) -> Contest:
    new, old = folder / "new.npy", folder / "old.npy"

    def write_files(seed: int) -> None:
        for path, side in zip(
            (new, old), procrustes.make_pair(1, rows, width, 0, seed), strict=True
        ):
            np.save(path, side[0])

    def ours(_: None) -> None:
        adapter = Adapter(center=False, identity_prior=False, whiten=False, residual=None)
        adapter.fit_files(new, old).transform_files(new, folder / "ours.npy")

    def plain(_: None) -> None:
        x, y = np.load(new), np.load(old)
        for side in (x, y):
            side /= np.sqrt(np.einsum("ij,ij->i", side, side))[:, None]
        np.save(folder / "plain.npy", x @ orthogonal_procrustes(x, y)[0])

    def errors(_: Any) -> dict[str, float]:
        return {"ours": np.abs(np.load(folder / "ours.npy") - np.load(folder / "plain.npy")).max()}

    return Contest(
        job="Fit and apply a rotation",
        size=f"{rows:,}×{width}",
        make_input=write_files,
        ours=ours,
        peers={"SciPy": plain},
        rounds=3,
        operations=lambda _: 4 * rows * width**2,  # one product to fit, and one to apply
        errors=errors,
        targets={"SciPy": 1.2},
    )
