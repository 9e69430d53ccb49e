import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from stanchion.train.epidemic import Plan, join, plan, simulate
from stanchion.train.epidemic._trainer import Trainer
from stanchion.train.epidemic._wire import agreement

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path):
    """Starts Python with these arguments, in the test's folder."""
    with ExitStack() as stack:

        def run(*arguments):
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=tmp_path,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield run


def start_node(start, name, *options):
    command = ["-m", "stanchion.cli", "epidemic", "node", "peers.csv", "--json", "--name", name]
    return start(*command, "--output", f"{name}.safetensors", "--faulty", 1, *options)


def rounds_of(process):
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0
    return json.loads(output)["rounds"]


def test_processes_over_tls_equal_the_simulator(start, stanchion, app, build, make_peers, tmp_path):
    peers, lines = make_peers(4), ["name,address,certificate"]
    for peer in peers:
        assert stanchion("epidemic", "keygen", peer.name, "--output", tmp_path / "keys")[0] == 0
        lines.append(f"{peer.name},{peer.address},keys/{peer.name}.crt")
    (tmp_path / "peers.csv").write_text("\n".join(lines))
    options = ["--app", f"{app}:build", "--rounds", 12, "--seed", 7]
    running = [start_node(start, p.name, *options, "--key", f"keys/{p.name}.key") for p in peers]
    nodes, threads = [build(k) for k in range(4)], torch.get_num_threads()
    torch.set_num_threads(1)  # as in the processes; batch norm's sums depend on it
    simulate(nodes, plan(4, 1, 12), seed=7)
    torch.set_num_threads(threads)
    for peer, node, process in zip(peers, nodes, running, strict=True):
        assert [result["failures"] for result in rounds_of(process)] == [{}] * 12
        saved = load_file(tmp_path / f"{peer.name}.safetensors")
        torch.testing.assert_close(saved, dict(node.model.state_dict()), rtol=0, atol=0)


def test_a_killed_node_stops_nobody_and_rejoins(start, app, build, make_peers, tmp_path):
    peers = make_peers(3)
    lines = ["name,address", *(f"{peer.name},{peer.address}" for peer in peers)]
    (tmp_path / "peers.csv").write_text("\n".join(lines))
    options = ["--app", f"{app}:build_slow", "--rounds", 10**6]
    options += ["--checkpoint", "n2.checkpoint", "--checkpoint-seconds", 0]
    launch = partial(start_node, start, "n2", *options)
    start_node(start, "n1", *options[:4])
    victim, history = launch(), []

    def watch(result):
        history.append("n2" in result.failures)
        assert "n1" not in result.failures
        if len(history) == 5:
            victim.kill()
        if len(history) == 20:
            launch()
        if len(history) > 20 and not any(history[-10:]):
            raise KeyboardInterrupt
        assert time.monotonic() < deadline

    node, deadline = build(0), time.monotonic() + 240
    with pytest.raises(KeyboardInterrupt):
        join(node, plan(3, 1, 10**6), peers, "n0", on_round=watch)
    assert not any(history[:5])
    assert all(history[8:20])
    # It went on from its checkpoint, and skipped the rounds that it had missed.
    steps = load_file(tmp_path / "n2.checkpoint")["model.1.num_batches_tracked"]
    assert 12 <= steps < len(history) - 10


CAUSES = {
    "stalled": "it did not answer within 2 s",
    "busy": "it was still busy after",
    "oversized": "its reply is larger than the model",
    "short": "it sent 232 bytes for a model of 236",
    "other_model": "its model has other parameters",
    "nan": "its model holds NaN or infinity",
    "garbage": "it sent 1 bytes",
    "future": "it sent round 1152921504606846976",
}


def serve_faults(start, app, node, rounds, faults, peers):
    trainer = Trainer(node, 0, 0)
    layout = agreement(trainer.layout, rounds)
    pairs = (f"{fault}={peer.address}" for fault, peer in zip(faults, peers, strict=True))
    process = start(app.with_name("faulty_peer.py"), layout.hex(), trainer.size, *pairs)
    assert process.stdout.readline() == "ready\n"


def test_each_bad_reply_is_named_and_changes_nothing(start, app, build, make_peers):
    node, alone, peers = build(0, noisy=False), build(0, noisy=False), make_peers(9)
    serve_faults(start, app, node, 2, CAUSES, peers[1:])
    for result in join(node, Plan(9, 4, 2, 8, 4), peers, "n0", timeout=2, patience=1):
        assert result.over_bound == 1
        for peer, cause in zip(peers[1:], CAUSES.values(), strict=True):
            assert result.failures[peer.name].startswith(cause)
    simulate([alone], Plan(2, 0, 2, 0, 0))
    assert torch.equal(node.model[0].weight, alone.model[0].weight)


def test_a_busy_peer_costs_ever_less_and_no_honest_one_is_dropped(start, app, build, make_peers):
    nodes, peers = [build(k, noisy=False) for k in range(3)], make_peers(4)
    serve_faults(start, app, nodes[0], 6, ["busy"], peers[3:])

    def run(k):
        return join(nodes[k], plan(4, 1, 6), peers, f"n{k}", timeout=2, patience=3, seed=0)

    with ThreadPoolExecutor(3) as pool:
        for rounds in pool.map(run, range(3)):
            assert {name for result in rounds for name in result.failures} == {"n3"}
            waits = [float(c.split()[-2]) for result in rounds for c in result.failures.values()]
            assert waits[0] >= 3
            assert len(waits) < 3 or waits[2] < 3


def test_a_liar_moves_neither_the_weights_nor_the_round(start, app, build, make_peers):
    node, alone, peers = build(0, noisy=False), build(0, noisy=False), make_peers(3)
    serve_faults(start, app, node, 5, ["ahead", "nan"], peers[1:])
    rounds = join(node, Plan(3, 1, 5, 2, 1), peers, "n0")
    assert [result.number for result in rounds] == [1, 2, 3, 4, 5]
    assert [*rounds[0].failures] == ["n2"]
    simulate([alone], Plan(2, 0, 5, 0, 0))
    assert torch.equal(node.model[0].weight, alone.model[0].weight)
