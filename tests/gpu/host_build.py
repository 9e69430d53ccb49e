"""Builds the CUDA module with a C++ compiler alone, to run its device code on the host."""

import importlib.util
import os
import subprocess
import sysconfig
from functools import cache
from pathlib import Path

import pybind11

ROOT = Path(__file__).parents[2]
COMPILER = os.environ.get("CXX", "c++")


def compile_object(source, folder, *flags):
    """Headers in `folder` take the place of the kernels' own."""
    includes = [folder, ROOT / "cpp", ROOT / "kernels/cuda"]
    includes += [pybind11.get_include(), sysconfig.get_path("include")]
    output = folder / f"{Path(source).stem}.o"
    command = [COMPILER, "-std=c++20", "-fPIC", "-c", ROOT / source, "-o", output, *flags]
    subprocess.run([*command, *(f"-I{path}" for path in includes)], check=True)
    return output


def build(bindings, folder, *flags):
    kernels = compile_object("tests/gpu/launch_on_host.cpp", folder, *flags)
    library = folder / "_cuda.so"
    subprocess.run([COMPILER, "-shared", bindings, kernels, "-o", library, *flags], check=True)
    return library


@cache
def load(library):
    specification = importlib.util.spec_from_file_location("_cuda", library)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module
