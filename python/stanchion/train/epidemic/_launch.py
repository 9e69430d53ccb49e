"""A whole network of real nodes, started on a Ray cluster."""

import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stanchion._options import RobustRule
from stanchion.common.cluster import Cluster, started
from stanchion.common.progress import track
from stanchion.train.epidemic._join import PATIENCE, TIMEOUT, check_options, join
from stanchion.train.epidemic._node import Node, Round
from stanchion.train.epidemic._peers import Peer
from stanchion.train.epidemic._plan import Plan

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class Trained:
    weights: "dict[str, torch.Tensor]"  # the model's state dict, on the CPU
    rounds: list[Round]


def launch(
    cluster: Cluster,
    build: Callable[[int, int], Node],
    plan: Plan,
    *,
    rule: RobustRule = "nnm_trimmed_mean",
    timeout: float = TIMEOUT,
    patience: float = PATIENCE,
    checkpoints: str | Path | None = None,
    version: str | None = None,
    seed: int | None = None,
    progress: bool = False,
) -> list[Trained | None]:
    """Runs `build(index, plan.nodes)` and then `join` on a worker each, over mutual TLS.

    torch is seeded alike for each `build`, so that all nodes start from the same weights. A node
    that dies or raises in training is a faulty peer to the others, and its result is None. More
    than `plan.faulty` of them raise. The options are as for `join`.

    Args:
        checkpoints: A folder that all workers see, for a checkpoint of each node.
    """
    check_options(rule, timeout, patience, seed)
    options: dict[str, Any] = {"rule": rule, "timeout": timeout, "patience": patience, "seed": seed}
    options["version"] = version
    folder = None if checkpoints is None else Path(checkpoints).resolve()
    with started(cluster, _Member, exactly=plan.nodes) as workers:
        from ray.util.queue import Queue

        prepare = partial(_Member.prepare, build=build, count=plan.nodes)
        cards, news, latest = workers.each(prepare, losses=0), Queue(), 0
        shown = iter(track(range(plan.rounds), "Training", unit="round", progress=progress))

        def show() -> None:
            nonlocal latest
            for number in news.get_nowait_batch(news.size()):
                while latest <= number:  # a round counts once the next has begun
                    latest, _ = latest + 1, next(shown, None)

        train = partial(
            _Member.train, cards=cards, plan=plan, options=options, saved=folder, tell=news.put
        )
        return workers.each(train, losses=plan.faulty, meanwhile=show)


class _Member:
    """Its private key never leaves its worker."""

    def prepare(
        self, index: int, build: Callable[[int, int], Node], count: int
    ) -> tuple[str, bytes]:
        import torch
        from ray.util import get_node_ip_address

        from stanchion.train.epidemic._tls import write_identity

        torch.manual_seed(0)
        self._node = build(index, count)
        if not isinstance(self._node, Node):
            raise TypeError(f"build must return a Node, got {type(self._node).__name__}")
        with tempfile.TemporaryDirectory() as folder:
            write_identity(key := Path(folder, "key"), certificate := Path(folder, "own"), 3650)
            self._key, public = key.read_bytes(), certificate.read_bytes()
        host = get_node_ip_address()
        # Held until training begins, or another member could be given the same port.
        self._port = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._port.bind((host, 0))
        return f"{f'[{host}]' if ':' in host else host}:{self._port.getsockname()[1]}", public

    def train(
        self,
        own: int,
        cards: list[tuple[str, bytes]],
        plan: Plan,
        options: dict[str, Any],
        saved: Path | None,
        tell: Callable[[int], None],
    ) -> Trained:
        told_at = 0.0

        def report(result: Round) -> None:
            nonlocal told_at
            if time.monotonic() - told_at > 1 or result.number == plan.rounds:
                told_at = time.monotonic()
                tell(result.number)

        options = options | {"on_round": report, "checkpoint": saved and saved / f"node-{own}"}
        with tempfile.TemporaryDirectory() as folder:
            peers = []
            for index, (address, certificate) in enumerate(cards):
                (path := Path(folder, f"{index}.crt")).write_bytes(certificate)
                peers.append(Peer(f"node-{index}", address, path))
            (key := Path(folder, "key")).write_bytes(self._key)
            self._port.close()
            rounds = join(self._node, plan, peers, peers[own].name, key=key, **options)
        return Trained({k: v.cpu() for k, v in self._node.model.state_dict().items()}, rounds)
