"""What a call costs through pybind11, which Stanchion uses, and through nanobind."""

import subprocess
import sys
import tempfile
import timeit
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import cmake
import nanobind
import numpy as np
import pybind11

from bench import measure
from bench.contest import Result, speed_ups
from stanchion import ops

PACKAGES = ("nanobind", "pybind11")
ROUNDS = 9


def run(_: Namespace) -> Iterator[Result]:
    ours, theirs = _build()
    square = np.eye(3)
    yield _race("pybind11", "a number", 1.0, 10**6, ours=ours.number, nanobind=theirs.number)
    yield _race("pybind11", "a small array", square, 10**5, ours=ours.array, nanobind=theirs.array)
    yield _race("ops.procrustes", "3×3", square, 2000, ours=partial(ops.procrustes, square))


def _race(
    job: str, size: str, argument: Any, calls: int, **functions: Callable[..., Any]
) -> Result:
    timers = {
        name: timeit.Timer("call(x)", globals={"call": function, "x": argument}).timeit
        for name, function in functions.items()
    }
    seconds = {
        name: s / calls for name, s in measure.race(timers, lambda _: calls, ROUNDS)[0].items()
    }
    return Result(
        job=f"A call of {job}",
        size=size,
        seconds=measure.quartiles(seconds),
        speed_ups=speed_ups(seconds),
    )


def _build() -> tuple[Any, Any]:
    program = Path(cmake.CMAKE_BIN_DIR, "cmake")
    settings = [
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        f"-Dnanobind_DIR={nanobind.cmake_dir()}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        for step in (
            ["-S", str(Path(__file__).parent), "-B", folder, *settings],
            ["--build", folder, "-j2"],
        ):
            subprocess.run([program, *step], check=True, stdout=subprocess.DEVNULL)
        sys.path.append(folder)
        return import_module("with_pybind11"), import_module("with_nanobind")
