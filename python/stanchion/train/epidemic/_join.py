"""One real node's part in the training."""

import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stanchion import ops
from stanchion._options import RobustRule, check_choice, check_integer, check_number
from stanchion.common.extras import require_extra
from stanchion.common.files.locks import write_lock
from stanchion.common.progress import track
from stanchion.train.epidemic._node import Node, Round
from stanchion.train.epidemic._peers import Peer, index_of, is_loopback, plain_address, read_peers
from stanchion.train.epidemic._plan import Plan, draw_peers
from stanchion.train.epidemic._wire import MOST_MODEL_BYTES, agreement

if TYPE_CHECKING:
    from stanchion.train.epidemic._network import Network
    from stanchion.train.epidemic._trainer import Trainer

TIMEOUT, PATIENCE, CHECKPOINT_SECONDS = 20.0, 300.0, 30.0

_log = logging.getLogger("stanchion.train.epidemic")


def join(
    node: Node,
    plan: Plan,
    peer_list: str | Path | Sequence[Peer],
    name: str,
    *,
    key: str | Path | None = None,
    listen: str | None = None,
    insecure: bool = False,
    rule: RobustRule = "nnm_trimmed_mean",
    timeout: float = TIMEOUT,
    patience: float = PATIENCE,
    checkpoint: str | Path | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    version: str | None = None,
    seed: int | None = None,
    on_round: Callable[[Round], object] | None = None,
    progress: bool = False,
) -> list[Round]:
    """Trains `node` in place as the peer `name`, and returns once the others are done too.

    A peer that gives no usable model is replaced by the node's own, and a warning is logged.

    Args:
        peer_list: All the nodes, this one included; or a table with their `name`, `address` and
            `certificate`.
        key: The file with this node's private key.
        listen: HOST:PORT to listen on, if it is not the address in the list.
        insecure: Allows addresses beyond loopback without certificates.
        timeout: Seconds for one call. Half of them are left for sending the model.
        patience: Seconds to wait for a peer that is yet to start, or that says it is busy.
        checkpoint: A file that is written every `checkpoint_seconds`, and resumed if it exists.
            That of another model, optimiser, set of data or network is refused.
        version: Of your code, such as a hash of it. A checkpoint of another is refused too.
        seed: Makes the run equal `simulate`'s. Whoever knows it knows whom the node will pull, so
            by default it is random and secret.
        on_round: Called after each round.
    """
    check_options(rule, timeout, patience, seed)
    check_number("checkpoint_seconds", checkpoint_seconds, "[0, inf]")
    seed = secrets.randbits(128) if seed is None else int(seed)
    members = read_peers(peer_list)
    if len(members) != plan.nodes:
        raise ValueError(
            f"peer_list must hold the plan's {plan.nodes:,} nodes, got {len(members):,}"
        )
    index = index_of(name, members)
    address = members[index].address if listen is None else plain_address(listen)
    _check_security(members, address, key, insecure)

    require_extra("cluster")
    # A DataLoader's workers never use gRPC, which would print a line each time that they fork.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    from stanchion.train.epidemic._checkpoint import load_checkpoint, run_of, save_checkpoint
    from stanchion.train.epidemic._client import Terms
    from stanchion.train.epidemic._network import Network
    from stanchion.train.epidemic._tls import Credentials
    from stanchion.train.epidemic._trainer import Trainer

    trainer, name = Trainer(node, index, seed), members[index].name
    if (size := trainer.size * trainer.dtype.itemsize) > MOST_MODEL_BYTES:
        raise ValueError(f"the shared parameters must take under 2 GiB, got {size:,} bytes")
    terms = Terms(
        agreement(trainer.layout, plan.rounds),
        trainer.dtype,
        trainer.size,
        plan.rounds,
        timeout,
        patience,
        time.monotonic(),
    )
    network = Network(
        members, None if key is None else Credentials(members, index, Path(key)), terms
    )
    rounds, done, saved_at = [], 0, -math.inf
    warned: dict[str, int] = {}
    with ExitStack() as stack:
        if checkpoint is not None:
            stack.enter_context(write_lock(Path(checkpoint)))
            run = run_of(node, plan, rule, version)
            if Path(checkpoint).exists():
                done = load_checkpoint(Path(checkpoint), node, name, run)
            if done > plan.rounds:
                raise ValueError(f"{checkpoint} is of round {done:,}, past the last one")
        stack.enter_context(network.listening(address))
        training = _train(trainer, network, plan, members, index, seed, rule, done)
        for result in track(
            training, name, total=plan.rounds, done=done, unit="round", progress=progress
        ):
            rounds.append(result)
            _warn(result, plan, warned)
            if on_round is not None:
                on_round(result)
            is_due = time.monotonic() - saved_at >= checkpoint_seconds
            if checkpoint is not None and (is_due or result.number == plan.rounds):
                save_checkpoint(Path(checkpoint), node, name, result.number, run)
                saved_at = time.monotonic()
        network.outlast([other for other in range(plan.nodes) if other != index])
    return rounds


def check_options(rule: str, timeout: float, patience: float, seed: int | None) -> None:
    check_choice("rule", rule, RobustRule)
    check_number("timeout", timeout, "(0, 86400]")
    check_number("patience", patience, "[0, inf)")
    if seed is not None:
        check_integer("seed", seed, 0)


def _check_security(peers: Sequence[Peer], listen: str, key: object, insecure: bool) -> None:
    if (key is None) != (peers[0].certificate is None):
        raise ValueError("key must be given if, and only if, the peer list has certificates")
    for address in (listen, *(peer.address for peer in peers)):
        if key is None and not insecure and not is_loopback(address):
            raise ValueError(
                f"{address} is not loopback, so the peers need certificates: without them, one can "
                "pose as many. Use `stanchion epidemic keygen`, or insist with `insecure`"
            )


def _train(
    trainer: "Trainer",
    network: "Network",
    plan: Plan,
    peers: Sequence[Peer],
    index: int,
    seed: int,
    rule: RobustRule,
    number: int,
) -> Iterator[Round]:
    rows = np.empty((plan.peers + 1, trainer.size), trainer.dtype)
    if number:  # resumed; a slower peer may still want that round
        trainer.read(rows[0])
        network.publish(min(number, plan.rounds), rows[0])
    while number < plan.rounds:
        number += 1
        loss = trainer.step(number, rows[0])
        network.publish(number, rows[0])
        drawn = draw_peers(plan, seed, index, number).tolist()
        failures, served = {}, []
        for row, other, reply in zip(rows[1:], drawn, network.pull(number, drawn), strict=True):
            if isinstance(reply, Exception):
                # Drawing another would give the faulty peers that do answer a greater share.
                row[:], failures[peers[other].name] = rows[0], str(reply)
            else:
                served.append(reply[0])
                row[:] = reply[1]
        trainer.write(ops.robust_aggregate(trainer.work.place(rows), faulty=plan.trim, rule=rule))
        # The latest round that some honest peer has surely reached.
        if (latest := sorted(served + [number] * (plan.trim + 1))[-1 - plan.trim]) > number:
            _log.warning("round %d, skipping to round %d, where the others are", number, latest)
            trainer.read(rows[0])
            network.publish(number := latest, rows[0])
        yield Round(number, loss, int(len(failures) > plan.trim), failures)


def _warn(result: Round, plan: Plan, warned: dict[str, int]) -> None:
    """A dead peer would fill the log, so a warning is repeated only in a round twice as late."""
    news = {name: f"peer {name}: {cause}" for name, cause in result.failures.items()}
    if result.over_bound:
        news[""] = f"{len(result.failures)} pulls failed, and the plan allows for {plan.trim}"
    for topic, message in news.items():
        if result.number >= 2 * warned.get(topic, 0):
            warned[topic] = result.number
            _log.warning("round %d, %s", result.number, message)
