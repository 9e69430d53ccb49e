"""Value iteration against QuantEcon's modified policy iteration, on Garnet models."""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from quantecon.markov import DiscreteDP

from bench import measure
from stanchion import ops
from stanchion.control import MDP
from stanchion.control.value_iteration import solve
from stanchion.experiments._garnet import garnet

PACKAGES = ("numpy", "scipy", "quantecon")
STATES, MANY_STATES, DISCOUNT, ROUNDS = 20_000, 1_000_000, 0.99, 7


def make_models(seed: int) -> tuple[dict[str, Any], MDP, Any]:
    rows = garnet(STATES, 10, 10, seed)
    return rows, MDP(**rows), peers_model(rows)


def peers_model(rows: dict[str, Any]) -> Any:
    return DiscreteDP(
        rows["rewards"], rows["transitions"], DISCOUNT, rows["states"], rows["actions"]
    )


def by_peer(model: Any) -> Any:
    return model.solve("modified_policy_iteration", epsilon=1e-6).v


def by_us(mdp: MDP, tol: float = 1e-6) -> Any:
    return solve(mdp, discount=DISCOUNT, tol=tol).values


def exact_values(model: Any) -> Any:
    """Of the peer's policy, iterated in extended precision."""
    rewards, chain = model.RQ_sigma(model.compute_greedy(by_peer(model)))
    values, chain = np.zeros(STATES, np.longdouble), chain.astype(np.longdouble)
    for _ in range(100):
        values, earlier = rewards + DISCOUNT * (chain @ values), values
    return values + DISCOUNT / (1 - DISCOUNT) * (values - earlier).mean()


def prepare() -> Callable[[], Any]:
    """The caller's own arrays are counted too."""

    def job() -> None:
        rows = garnet(MANY_STATES, 10, 10, 0)
        by_us(MDP(**rows))

    return job


def run(_: Namespace) -> Iterator[dict[str, Any]]:
    exact = exact_values(make_models(0)[2])  # which also compiles the peer
    contenders: dict[str, Callable[[Any], Any]] = {
        "solve": lambda models: by_us(models[1]),
        "solve to 1e-11": lambda models: by_us(models[1], 1e-11),
        "load and solve": lambda models: by_us(MDP(**models[0])),
        "peer": lambda models: by_peer(models[2]),
        "peer, loading": lambda models: by_peer(peers_model(models[0])),
    }
    for threads in sorted({1, ops.get_num_threads()}):
        with measure.threads(threads):
            seconds, results = measure.race(contenders, make_models, ROUNDS)
        for job in list(contenders)[:3]:
            peer = "peer, loading" if "load" in job else "peer"
            yield {
                "job": job,
                "threads": threads,
                "ms": float(np.median(seconds[job]) * 1e3),
                "peer_ms": float(np.median(seconds[peer]) * 1e3),
                "speed-up": float(np.median(seconds[peer] / seconds[job])),
                "error": float(abs(results[job][0] - exact).max()),
                "peer_error": float(abs(results[peer][0] - exact).max()),
                "peak_MB": "",
                "quartiles": measure.quartiles(seconds),
            }
    peak, mdp = measure.peak_megabytes(prepare), MDP(**garnet(MANY_STATES, 10, 10, 0))
    started = time.perf_counter()
    by_us(mdp)
    milliseconds, threads = (time.perf_counter() - started) * 1e3, ops.get_num_threads()
    yield {"job": "a million states", "threads": threads, "ms": milliseconds, "peak_MB": peak}
