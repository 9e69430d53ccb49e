"""Backends for the kernels' tests: on the GPU if there is one, and else on its stand-ins."""

import os
from functools import partial

import pytest
import torch

from tests.gpu import host_build, pretend

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined


@pytest.fixture(scope="session")
def host_bindings(tmp_path_factory):
    return host_build.compile_object("kernels/cuda/module.cpp", tmp_path_factory.mktemp("bindings"))


@pytest.fixture(scope="session")
def host_module(host_bindings, tmp_path_factory):
    return host_build.load(host_build.build(host_bindings, tmp_path_factory.mktemp("host"), "-O2"))


@pytest.fixture
def gpu(request, monkeypatch):
    if HAS_GPU:
        yield torch.device("cuda", torch.cuda.current_device())
        return
    pytest.importorskip("triton")
    pretend.install(monkeypatch, request.getfixturevalue("host_module"))
    with pretend.PretendGpu():
        yield pretend.GPU


@pytest.fixture(params=["cpu", "reference", "triton", "cuda"])
def backend(request):
    """Parametrise it indirectly for fewer backends."""
    if request.param == "triton":
        pytest.importorskip("triton")
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def launches(gpu, monkeypatch):
    """The names of the kernels that were launched."""
    from stanchion.ops._gpu import aggregate, edit, procrustes, scheduler, wasserstein

    names = set()

    def record(launch, kernel, *arguments, **options):
        names.add(getattr(kernel, "__name__", kernel))
        launch(kernel, *arguments, **options)

    for module in (aggregate, edit, procrustes, scheduler, wasserstein):
        for name in {"launch_cuda", "launch_triton"} & set(vars(module)):
            monkeypatch.setattr(module, name, partial(record, getattr(module, name)))
    return names


@pytest.fixture
def sized(backend):
    """Chooses the smaller of two test cases for the interpreter, which is very slow."""
    return lambda full, small: small if backend in ("triton", "cuda") and not HAS_GPU else full
