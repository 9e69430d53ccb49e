"""Seeded properties of every compiled kernel, on random shapes, types, strides and thread counts.

It needs only the core, and so also runs by itself: in a bare wheel, under an emulator, or on a
build with sanitizers, as `python properties.py [_cpu.so]`.
"""

import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

if __name__ == "__main__" and sys.argv[1:]:
    specification = importlib.util.spec_from_file_location("stanchion._cpu", sys.argv[1])
    sys.modules["stanchion._cpu"] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(sys.modules["stanchion._cpu"])

from stanchion import control, ops
from stanchion.control import value_iteration
from stanchion.experiments._garnet import garnet
from stanchion.serve import scheduling

POLICIES = ["fcfs", "mlfq", "sjf", "trail", "sagesched", "oracle"]
SEEDS = range(24)
SIZES = [1, 2, 3, 5, 7, 8, 15, 16, 17, 31, 33, 64, 67]  # around the vectors' widths


def size(rng, most=67):
    return int(rng.choice([n for n in SIZES if n <= most]))


def numbers(rng, *shape):
    """Sometimes in float32, with ties, or strided. Every value is exact in either type."""
    values = rng.normal(size=shape).astype(np.float32)
    values = values.round() if rng.random() < 0.3 else values
    values = values.astype(rng.choice([np.float32, np.float64]))
    return np.repeat(values, 2, -1)[..., ::2] if rng.random() < 0.3 else values


def close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
    return found


def wasserstein(rng):
    width, p = size(rng), int(rng.integers(1, 3))
    clouds = [numbers(rng, size(rng, 33), width) for _ in range(rng.integers(2, 5))]
    found = ops.wasserstein_matrix([*clouds, rng.permutation(clouds[0])], p=p)
    assert found[0, -1] == 0
    assert (found[:, None] <= found[:, :, None] + found + 1e-4).all()  # the triangle inequality
    return close(found[:-1, :-1], ops.wasserstein_matrix(clouds, p=p, backend="reference"))


def procrustes(rng):
    count, rows, width, proper = size(rng) * 8, size(rng), size(rng, 17), bool(rng.integers(2))
    source, target = numbers(rng, count, rows, width), numbers(rng, count, rows, width)
    found = ops.procrustes(source, target, proper=proper)
    best = ops.procrustes(source, target, proper=proper, backend="reference")
    close(found.mT @ found, np.broadcast_to(np.eye(width), found.shape))
    assert not proper or (np.linalg.det(found) > 0).all()
    # With few rows the best map is not unique, but its fit is.
    close(*((source @ each * target).sum((1, 2)) for each in (found, best)), 1e-3)
    return found


def large_inputs(rng):
    """Those that take the bounds and the coarse simplex, and the blocked product."""
    width, rows = size(rng) + 60, size(rng) * int(rng.choice([1, 70]))
    x, y = (numbers(rng, 16 * int(rng.integers(1, 4)), width) for _ in range(2))
    distances = ops.wasserstein_matrix([x, y, numbers(rng, size(rng) + 7, width)])
    close(distances[:2, :2], ops.wasserstein_matrix([x, y], backend="reference"))
    a, b = (numbers(rng, rows, n).astype(np.float32) for n in (width, size(rng) * 5))
    maps = ops.procrustes(a, b), ops.procrustes(a, b, backend="reference")
    close(*((a @ each * b).sum() for each in maps), 1e-3)
    return np.append(distances, maps[0])


def gittins(rng):
    count, samples = size(rng) * 4, size(rng) * int(rng.choice([1, 9]))
    costs, ages = abs(numbers(rng, count, samples)), abs(numbers(rng, count, size(rng, 5)))
    weights = abs(numbers(rng, count, samples)) + 0.1 if rng.integers(2) else None
    close(ops.service_cost(costs, ages[:, :1]), ages[:, :1] * (ages[:, :1] / 2 + costs))
    found = ops.gittins_index(costs, ages, weights=weights)
    last = {"weights": None if weights is None else weights[-1], "backend": "reference"}
    close(found[-1], ops.gittins_index(costs[-1], ages[-1], **last), 1e-9)
    return found


def aggregate(rng):
    count, width = size(rng, 33), size(rng) * int(rng.choice([1, 601]))
    vectors, faulty = rng.normal(size=(count, width)), int(rng.integers((count + 1) // 2))
    vectors[: rng.integers(faulty + 1), -1] = np.nan
    rule = str(rng.choice(["nnm_trimmed_mean", "trimmed_mean", "median", "geometric_median"]))
    options = {"faulty": faulty, "rule": rule}
    found = ops.robust_aggregate(vectors.astype(rng.choice([np.float32, float])), **options)
    honest = vectors[np.isfinite(vectors).all(1)]
    assert ((honest.min(0) - 1e-5 <= found) & (found <= honest.max(0) + 1e-5)).all()
    expected = ops.robust_aggregate(vectors, **options, backend="reference")
    close(ops.robust_aggregate(vectors, **options), expected)
    return found


def edit(rng):
    width, outputs, count = (size(rng) * int(rng.choice([1, most])) for most in (5, 1, 3))
    keys, targets, kept = numbers(rng, count, width), numbers(rng, count, outputs), size(rng, count)
    solver = ops.EditSolver(
        np.eye(width) * width, outputs, dtype=rng.choice(["float32", "float64"])
    )
    solver.add(keys, targets)
    solver.remove(keys[kept:], targets[kept:])
    k, r = keys[:kept].astype(float), targets[:kept]
    return close(solver.delta, np.linalg.solve(np.eye(width) * width + k.T @ k, k.T @ r).T, 1e-3)


def bellman(rng):
    states, actions = size(rng) * int(rng.choice([1, 200])), size(rng, 5)
    model = garnet(states, actions, size(rng, min(states, 17)), int(rng.integers(99)))
    values = value_iteration.solve(control.MDP(**model), discount=0.8).values
    backups = model["rewards"] + 0.8 * model["transitions"] @ values
    return close(values, backups.reshape(states, actions).max(1))


def simulator(rng):
    count = size(rng) * 3
    inputs, outputs = rng.integers(1, 200, (2, count))
    trace = scheduling.Trace(np.sort(rng.random(count)), inputs, outputs)
    hardware = scheduling.Hardware(step=(1e-3,) * 4 + (0,) * 3, kv_tokens=900, slots=size(rng, 8))
    policy, eviction = rng.choice(POLICIES), rng.choice(["swap", "recompute"])
    found = scheduling.simulate(trace, hardware, policy=str(policy), eviction=str(eviction))
    assert found.completed == count
    assert found.peak_kv_tokens <= hardware.kv_tokens
    assert ((found.ttft > 0) & (found.ttft <= found.ttlt)).all()
    return found.ttlt


KERNELS = [wasserstein, procrustes, large_inputs, gittins, aggregate, edit, bellman, simulator]


def result(kernel, seed):
    return kernel(np.random.default_rng(seed)).tobytes()


def check(kernel, seeds=SEEDS):
    """One thread, several, and calls from several Python threads all give the same bits."""
    before = ops.get_num_threads()
    try:
        ops.set_num_threads(1)
        expected = [result(kernel, seed) for seed in seeds]
        ops.set_num_threads(3)
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(result, [kernel] * len(seeds), seeds)) == expected
    finally:
        ops.set_num_threads(before)


if __name__ == "__main__":
    for each in KERNELS:
        check(each)
    print(f"All kernels hold on {ops.instruction_set()}")
