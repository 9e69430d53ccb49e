"""`stanchion epidemic`."""

import ast
import os
import re
import shutil
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from safetensors import SafetensorError, safe_open
from typer import Argument, Option

from stanchion import Cluster
from stanchion._options import RobustRule
from stanchion.cli._cluster import Cpus, Gpus
from stanchion.cli._functions import load_function
from stanchion.cli._outputs import claim_output
from stanchion.cli._terminal import (
    JsonFlag,
    Overwrite,
    console,
    default_of,
    new_table,
    print_json,
    printable,
)
from stanchion.common.extras import require_extra
from stanchion.common.files.folder import new_folder
from stanchion.common.files.locks import write_lock
from stanchion.common.files.stored import digest, replace_atomically
from stanchion.train import epidemic

group = typer.Typer(no_args_is_help=True, help="Train without a server, among faulty peers.")

Faulty = Annotated[int, Option(help="The most nodes that lie, crash or stall.")]
Rounds = Annotated[int, Option(help="Rounds of training.")]
Confidence = Annotated[float, Option(help="That no pull ever meets too many faulty peers.")]
App = Annotated[
    str, Option(help="FILE.py:FUNCTION or MODULE:FUNCTION. FUNCTION(index, count) returns a Node.")
]
Nodes = Annotated[int, Option(help="All the nodes, faulty ones included.")]
Rule = Annotated[RobustRule, Option(help="How models are combined.")]
Timeout = Annotated[float, Option(help="Seconds for one call to a peer.")]
Patience = Annotated[
    float, Option(help="Seconds to wait for a peer that is busy, or yet to start.")
]
Seed = Annotated[int | None, Option(help="For tests. [default: random and secret]")]
Peers = Annotated[int | None, Option(help="To pull per round. [default: the fewest that suffice]")]


@group.command()
def plan(
    nodes: Nodes,
    faulty: Faulty,
    rounds: Rounds,
    confidence: Confidence = 0.99,
    peers: Peers = None,
    as_json: JsonFlag = False,
) -> None:
    """Find how many peers to pull, and how many values to trim."""
    found = epidemic.plan(nodes, faulty, rounds, confidence=confidence, peers=peers)
    if as_json:
        print_json(_described(found))
        return
    print(
        f"Pull {found.peers:,} peers per round, and trim {found.trim:,}.\n"
        f"The chance that a pull ever meets more faulty peers: {1 - found.probability:.2g}\n"
        f"Messages per round: {found.messages_per_round:,} (all-to-all: {nodes * (nodes - 1):,})"
    )


@group.command()
def keygen(
    name: Annotated[str, Argument(help="Of the files NAME.key and NAME.crt.")],
    output: Annotated[Path, Option(help="Their folder.")] = Path(),
    days: Annotated[int, Option(min=1, max=36_500, help="Until the certificate expires.")] = 3650,
) -> None:
    """Make a node's private key, and the certificate that goes into the peer list."""
    if not re.fullmatch(r"\w[\w .-]*", name):
        raise ValueError(f"NAME must be a plain file name, got {name!r}")
    key, certificate = output / f"{name}.key", output / f"{name}.crt"
    epidemic.keygen(key, certificate, days=days)
    print(f"Keep {printable(key)} secret, and give {printable(certificate)} to every peer.")


@group.command()
def node(
    peer_list: Annotated[
        Path, Argument(help="A table with each node's `name`, `address` and `certificate`.")
    ],
    name: Annotated[str, Option(help="This node's, in the list.")],
    app: App,
    faulty: Faulty,
    rounds: Rounds,
    output: Annotated[Path, Option(help="A .safetensors file for the trained weights.")],
    key: Annotated[Path | None, Option(help="This node's private key.")] = None,
    checkpoint: Annotated[
        Path | None, Option(help="A file to save the node in, and to rejoin from.")
    ] = None,
    checkpoint_seconds: Annotated[float, Option(help="Between saves.")] = default_of(
        epidemic.join, "checkpoint_seconds"
    ),
    confidence: Confidence = 0.99,
    peers: Peers = None,
    rule: Rule = "nnm_trimmed_mean",
    timeout: Timeout = default_of(epidemic.join, "timeout"),
    patience: Patience = default_of(epidemic.join, "patience"),
    listen: Annotated[
        str | None, Option(help="HOST:PORT. [default: its address in the list]")
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Go beyond loopback without certificates.")
    ] = False,
    seed: Seed = None,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Run one node, until all are done."""
    members = epidemic.read_peers(peer_list)
    index = epidemic.index_of(name, members)
    found = epidemic.plan(len(members), faulty, rounds, confidence=confidence, peers=peers)
    version = _version_of(app)
    run = digest([version, name, checkpoint and checkpoint.resolve()])
    overwrite |= bool(checkpoint and checkpoint.exists()) and _run_of(output) == run
    claim_output(output, peer_list, key, checkpoint, overwrite=overwrite, suffixes=[".safetensors"])
    output.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(output.parent, os.W_OK):
        raise ValueError(f"--output must be a file that can be written, got {output}")
    own = _build(app, index, len(members))

    def save_at_the_end(result: epidemic.Round) -> None:
        if result.number == rounds:  # before the wait for the others, which may be cut short
            _save_weights(own.model.state_dict(), output, run)

    results = epidemic.join(
        own,
        found,
        members,
        name,
        key=key,
        listen=listen,
        insecure=insecure,
        rule=rule,
        timeout=timeout,
        patience=patience,
        checkpoint=checkpoint,
        checkpoint_seconds=checkpoint_seconds,
        version=version,
        seed=seed,
        on_round=save_at_the_end,
        progress=True,
    )
    if not results:  # the checkpoint was of the last round
        _save_weights(own.model.state_dict(), output, run)
    if as_json:
        print_json({"plan": _described(found), "rounds": [asdict(result) for result in results]})
    else:
        _print_summary(results, output)


@group.command()
def launch(
    ray: Annotated[str, Option(metavar="ADDRESS", help="A Ray cluster: HOST:PORT, or auto.")],
    app: App,
    nodes: Nodes,
    faulty: Faulty,
    rounds: Rounds,
    output: Annotated[Path, Option(help="A new folder, for each node's trained weights.")],
    cpus: Cpus = 1,
    gpus: Gpus = 0,
    confidence: Confidence = 0.99,
    peers: Peers = None,
    rule: Rule = "nnm_trimmed_mean",
    timeout: Timeout = default_of(epidemic.join, "timeout"),
    patience: Patience = default_of(epidemic.join, "patience"),
    seed: Seed = None,
    as_json: JsonFlag = False,
) -> None:
    """Run all the nodes on a Ray cluster, a worker each."""
    found = epidemic.plan(nodes, faulty, rounds, confidence=confidence, peers=peers)
    saved = output.resolve().with_name(f".{output.resolve().name}.checkpoints")
    with write_lock(output), new_folder(output) as folder:
        results = epidemic.launch(
            Cluster(ray, cpus=cpus, gpus=gpus),
            partial(_build, app),
            found,
            rule=rule,
            timeout=timeout,
            patience=patience,
            checkpoints=saved,
            version=_version_of(app),
            seed=seed,
            progress=True,
        )
        alive = {f"node-{index}": result for index, result in enumerate(results) if result}
        for name, result in alive.items():
            _save_weights(result.weights, folder / f"{name}.safetensors")
    shutil.rmtree(saved, ignore_errors=True)
    if as_json:
        listed = {name: [*map(asdict, result.rounds)] for name, result in alive.items()}
        print_json({"plan": _described(found), "rounds": listed})
    else:
        print(f"{len(alive):,} of {nodes:,} nodes finished. As {next(iter(alive))} saw it:")
        _print_summary(next(iter(alive.values())).rounds, output)


def _described(found: epidemic.Plan) -> dict[str, Any]:
    derived = {"probability": found.probability, "messages_per_round": found.messages_per_round}
    return asdict(found) | derived


def _version_of(app: str) -> str:
    """Of its code, whatever its comments and layout. Building it names any fault in it."""
    source, _, function = app.rpartition(":")
    with suppress(OSError, ValueError, SyntaxError, ImportError, AttributeError, TypeError):
        if not source.endswith(".py"):
            sys.path.insert(0, str(Path.cwd()))
            source = find_spec(source).origin  # type: ignore[assignment,union-attr]
        return digest([function, ast.unparse(ast.parse(Path(source).read_bytes()))])
    return app


def _run_of(output: Path) -> str | None:
    """The mark by which a rejoining node knows its own output."""
    with suppress(OSError, SafetensorError), safe_open(output, "numpy") as file:
        return dict(file.metadata() or {}).get("run")
    return None


def _build(app: str, index: int, count: int) -> epidemic.Node:
    require_extra("models")
    import torch

    torch.manual_seed(0)  # so that all nodes start from the same weights
    function = load_function("--app", app)
    try:
        built = function(index, count)
    except TypeError as error:
        raise ValueError(f"{app}, called with (index, count): {error}") from None
    if not isinstance(built, epidemic.Node):
        raise ValueError(f"{app} must return a Node, got {type(built).__name__}")
    return built


def _save_weights(weights: dict[str, Any], output: Path, run: str = "") -> None:
    import safetensors.torch

    state = {key: value.cpu().contiguous().clone() for key, value in weights.items()}
    with replace_atomically(output) as file:
        file.write(safetensors.torch.save(state, {"format": "pt", "run": run}))


def _print_summary(results: list[epidemic.Round], output: Path) -> None:
    counts = Counter(peer for result in results for peer in result.failures)
    causes = {peer: cause for result in results for peer, cause in result.failures.items()}
    if counts:
        table = new_table("Peer", "Failed pulls", "Last cause", numeric=("Failed pulls",))
        for peer, count in counts.most_common():
            table.add_row(printable(peer), f"{count:,}", printable(causes[peer]))
        console().print(table)
    if over_bound := sum(result.over_bound for result in results):
        print(f"In {over_bound:,} rounds, more pulls failed than the plan allows for.")
    if results:
        print(f"The loss went from {results[0].loss:.3g} to {results[-1].loss:.3g}.", end=" ")
    print(f"Wrote {printable(output)}.")
