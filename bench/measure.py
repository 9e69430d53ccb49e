"""Time, memory and the hardware's limits."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from stanchion import ops

# BLAS and OpenMP threads spin for a while after a call, and would slow whoever runs next.
_SETTLE_SECONDS = 0.2


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Limits our kernels and the peers' BLAS and OpenMP alike."""
    before = ops.get_num_threads()
    ops.set_num_threads(count)
    try:
        with threadpool_limits(count):
            yield
    finally:
        ops.set_num_threads(before)


def race(
    contenders: Mapping[str, Callable[[Any], Any]], make_input: Callable[[int], Any], rounds: int
) -> tuple[dict[str, np.ndarray], dict[str, list[Any]]]:
    """Each contender's seconds and result per round. They take turns on each round's new input."""
    seconds = {name: np.zeros(rounds) for name in contenders}
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    for number in range(rounds):
        data = make_input(number)
        for name, run in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            start = time.perf_counter()
            results[name].append(run(data))
            seconds[name][number] = time.perf_counter() - start
    return seconds, results


def race_on_gpu(
    contenders: Mapping[str, Callable[[Any], Any]],
    fresh: Callable[[int], Any],
    rounds: int,
    gpu: Any,
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Times until the GPU is idle. A first round, which compiles, gives only the results."""
    import torch

    def awaited(call: Callable[[Any], Any], data: Any) -> Any:
        result = call(data)
        torch.cuda.synchronize(gpu)
        return result

    timed = {name: partial(awaited, call) for name, call in contenders.items()}
    seconds, results = race(timed, partial(awaited, fresh), rounds + 1)
    return {n: s[1:] for n, s in seconds.items()}, {n: found[0] for n, found in results.items()}


def quartiles(seconds: Mapping[str, np.ndarray]) -> dict[str, list[float]]:
    return {
        name: [float(f"{q:.4g}") for q in np.quantile(taken, [0.25, 0.5, 0.75])]
        for name, taken in seconds.items()
    }


def peak_megabytes(prepare: Callable[..., Callable[[], Any]], *args: Any) -> float:
    """How far `prepare(*args)()` raises the resident memory of a new process, while it runs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_watch_memory, prepare, args).result()


def _watch_memory(prepare: Callable[..., Callable[[], Any]], args: tuple[Any, ...]) -> float:
    call, process = prepare(*args), psutil.Process()
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(call)
        while not wait([job], timeout=0.001).done:
            peak = max(peak, process.memory_info().rss)
        job.result()
    return float(max(peak, process.memory_info().rss) - before) / 2**20


@cache
def peak_flops(thread_count: int) -> float:
    """Of a large matrix product in float32."""
    matrix = np.ones((2048, 2048), np.float32)
    with threads(thread_count):
        seconds, _ = race({"product": lambda m: m @ m}, lambda _: matrix, 5)
    return float(2 * len(matrix) ** 3 / seconds["product"].min())


def product_operations(call: Callable[[Any], Any], argument: Any) -> float:
    """In the matrix products that torch makes during a call."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    plain_products = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with plain_products, FlopCounterMode(display=False) as counter:
        call(argument)
    return float(counter.get_total_flops())
