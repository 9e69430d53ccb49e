"""Value iteration against QuantEcon's modified policy iteration, on Garnet models."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from quantecon.markov import DiscreteDP

from bench.contest import Contest, Outputs, Result, hold
from stanchion.control import MDP
from stanchion.control.value_iteration import solve
from stanchion.experiments._garnet import garnet

PACKAGES = ("numpy", "scipy", "quantecon")
STATES, MANY_STATES, DISCOUNT = 20_000, 1_000_000, 0.99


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


def run(_: Namespace) -> Iterator[Result]:
    for tol, loads in [(1e-6, False), (1e-11, False), (1e-6, True)]:
        yield hold(partial(contest, tol, loads))
    yield hold(_many_states, also_on_one_thread=False)


def contest(tol: float, loads: bool) -> Contest:
    exact = exact_values(make_models(0)[2])  # which also compiles the peer

    def errors(outputs: Outputs) -> dict[str, float]:
        return {name: abs(found[0] - exact).max() for name, found in outputs.items()}

    return Contest(
        job="Load and solve an MDP" if loads else "Solve an MDP",
        size=f"{STATES:,} states, tol {tol:.0e}".replace("e-0", "e-"),
        make_input=make_models,
        ours=lambda models: by_us(MDP(**models[0]) if loads else models[1], tol),
        peers={"QuantEcon": lambda models: by_peer(peers_model(models[0]) if loads else models[2])},
        floor=lambda models: models[0]["transitions"] @ np.ones(STATES),  # one sweep, by SciPy
        errors=errors,
    )


def _many_states() -> Contest:
    return Contest(
        job="Load and solve an MDP",
        size=f"{MANY_STATES:,} states, tol 1e-6",
        make_input=partial(garnet, MANY_STATES, 10, 10),
        ours=lambda rows: by_us(MDP(**rows)),
        rounds=1,
    )
