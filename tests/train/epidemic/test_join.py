"""Real nodes on loopback, as threads. test_processes.py runs them as processes."""

import struct
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import grpc
import pytest
import torch
from torch.nn.functional import cross_entropy

from stanchion.train.epidemic import Peer, Plan, join, plan, simulate
from stanchion.train.epidemic._checkpoint import load_checkpoint, save_checkpoint
from stanchion.train.epidemic._join import _check_security
from stanchion.train.epidemic._peers import read_peers
from stanchion.train.epidemic._tls import write_identity

FIXTURE = Path(__file__).parents[2] / "fixtures" / "epidemic_checkpoint_v1.safetensors"


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result(120) for future in [pool.submit(job) for job in jobs]]


def certify(peers, folder):
    for peer in peers:
        write_identity(folder / f"{peer.name}.key", folder / f"{peer.name}.crt", 1)
    return [replace(peer, certificate=folder / f"{peer.name}.crt") for peer in peers]


def slowed(node, seconds):
    def loss(model, batch):
        time.sleep(seconds)
        return cross_entropy(model(batch[0]), batch[1])

    return replace(node, loss=loss)


def test_a_late_start_and_steps_longer_than_the_timeout_lose_no_pull(build, make_peers):
    peers, design = make_peers(2), plan(2, 0, 2)
    real, simulated = ([build(k, noisy=False) for k in range(2)] for _ in range(2))

    def late():
        time.sleep(2.5)
        return join(slowed(real[1], 2.5), design, peers, "N1", timeout=2, seed=0)

    results = together(lambda: join(real[0], design, peers, "n0", timeout=2, seed=0), late)
    assert [result.failures for rounds in results for result in rounds] == [{}] * 4
    simulate(simulated, design)
    for ours, theirs in zip(real, simulated, strict=True):
        assert torch.equal(ours.model[0].weight, theirs.model[0].weight)


def test_a_peer_that_never_starts_is_awaited_once(build, make_peers, caplog):
    rounds = join(build(0), plan(2, 0, 50), make_peers(2), "n0", patience=0.5)
    assert [result.over_bound for result in rounds] == [1] * 50
    assert "round 32, peer n1: it cannot be reached" in caplog.text
    assert len(caplog.records) == 12


def test_one_peer_cannot_pose_as_another_and_strangers_get_nothing(build, make_peers, tmp_path):
    peers = certify(make_peers(3), tmp_path)
    (stranger,) = certify([replace(peers[2], name="stranger")], tmp_path)
    design = Plan(3, 1, 3, 2, 1)

    def run(name, members, listen=None):
        options = {"key": tmp_path / f"{name}.key", "listen": listen, "patience": 3}
        return lambda: join(build(0, noisy=False), design, members, name, **options)

    # n1 answers at n2's address too.
    posing = run("n1", peers, peers[2].address)
    honest, _, _ = together(run("n0", peers), run("n1", peers), posing)
    assert all("cannot be reached" in result.failures["n2"] for result in honest)
    assert "n1" not in honest[0].failures
    _, outside = together(run("n0", peers), run("stranger", [*peers[:2], stranger]))
    assert all("n0" in result.failures for result in outside)


def test_a_malformed_request_does_not_disturb_a_node(build, make_peers):
    peers = make_peers(2)

    def ask(_):
        with grpc.insecure_channel(peers[0].address, [("grpc.enable_http_proxy", 0)]) as channel:
            call = channel.unary_unary("/stanchion.epidemic.v1.Node/Pull")
            for request in (b"", bytes(10**6)):
                with pytest.raises(grpc.RpcError):
                    call(request, timeout=20)
            assert len(call(struct.pack("<QI", 2**64 - 1, 0), timeout=20)) == 40
            reply = call(struct.pack("<QI", 1, 0), timeout=20)
            assert (reply[:8], len(reply)) == (struct.pack("<Q", 1), 40 + 4 * 59)
        with pytest.raises(OSError, match="cannot listen on"):
            join(build(0), plan(2, 0, 1), peers, "n0")

    assert join(build(0, noisy=False), plan(2, 0, 2), peers, "n0", patience=0, on_round=ask)


def test_a_resumed_node_ends_as_an_unbroken_one(build, make_peers, tmp_path):
    def run(rounds, **options):
        node = build(0, noisy=False)
        node = replace(node, optimizer=torch.optim.Adam(node.model.parameters(), 0.1))
        results = join(node, Plan(2, 0, rounds, 0, 0), make_peers(2), "n0", **options)
        return node.model[0].weight, [result.number for result in results]

    checkpoint = tmp_path / "node.safetensors"
    run(3, checkpoint=checkpoint)
    weights, numbers = run(5, checkpoint=checkpoint)
    assert numbers == [4, 5]
    assert torch.equal(weights, run(5)[0])
    assert torch.equal(weights, run(5, checkpoint=checkpoint)[0])


def test_a_checkpoint_is_refused_after_any_change(build, make_peers, tmp_path):
    def run(node=None, rounds=2, **options):
        options = {"checkpoint": tmp_path / "node", "version": "1"} | options
        node = node or build(0, noisy=False)
        return join(
            node, plan(2, 0, rounds), make_peers(2), "n0", patience=0, timeout=0.2, **options
        )

    assert (len(run()), run()) == (2, [])
    faster = build(0, noisy=False)
    faster.optimizer.param_groups[0]["lr"] *= 2
    changes = {
        "version of the app": {"version": "2"},
        "learning rate": {"node": faster},
        "set of data": {"node": replace(build(0, noisy=False), data=[torch.ones(1)])},
        "network or rule": {"rule": "median"},
        "past the last": {"rounds": 1},
    }
    for cause, change in changes.items():
        with pytest.raises(ValueError, match=cause):
            run(**change)


def test_a_checkpoint_of_version_1_opens_whole(build, tmp_path):
    node = build(0)
    assert load_checkpoint(FIXTURE, node, "n0", {"set of data": "unknown"}) == 3
    assert node.model[1].num_batches_tracked == 3
    assert node.optimizer.param_groups[0]["lr"] == 0.05
    assert all(state["momentum_buffer"].any() for state in [*node.optimizer.state.values()][2:])
    save_checkpoint(tmp_path / "again", node, "n0", 3, {})
    assert (tmp_path / "again").read_bytes()[-600:] == FIXTURE.read_bytes()[-600:]
    adam = replace(node, optimizer=torch.optim.Adam(node.model.parameters()))
    for other, name, message in [
        (node, "n1", "of n0, not of n1"),
        (build(0, width=4), "n0", "another model"),
        (adam, "n0", "another optimizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_checkpoint(FIXTURE, other, name, {})


@pytest.mark.parametrize("host", ["192.0.2.1", "0.0.0.0", "[::]", "node.invalid"])
def test_beyond_loopback_needs_certificates_or_insistence(host):
    near, far = Peer("a", "LocalHost:1"), Peer("b", f"{host}:1")
    for peers, listen in [([near, far], near.address), ([near, Peer("c", "[::1]:1")], far.address)]:
        with pytest.raises(ValueError, match="is not loopback"):
            _check_security(peers, listen, None, insecure=False)
        _check_security(peers, listen, None, insecure=True)


def test_bad_identities_are_refused(build, make_peers, tmp_path):
    first, second = certify(make_peers(2), tmp_path)
    key = tmp_path / "n0.key"
    assert key.stat().st_mode & 0o777 == 0o600
    for other, own_key, message in [
        (replace(second, certificate=first.certificate), key, "n0 and n1 have one key"),
        (replace(second, certificate=key), key, "must be a self-signed PEM certificate"),
        (second, tmp_path / "n1.key", "is not the key of n0's certificate"),
        (second, first.certificate, "must be a private key"),
        (second, None, "key must be given"),
    ]:
        with pytest.raises(ValueError, match=message):
            join(build(0), plan(2, 0, 1), [first, other], "n0", key=own_key)
    with pytest.raises(ValueError, match="never overwritten"):
        write_identity(key, tmp_path / "new.crt", 1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("A;127.0.0.1:2;b.crt", "line 3: the name A is listed twice"),
        ("b;localhost:01;b.crt", "line 3: the address 127.0.0.1:1 is listed twice"),
        ("b;127.0.0.1:2;", "line 3: a certificate is missing"),
        ("b;127.0.0.1;b.crt", "line 3: address must be HOST:PORT"),
        ("b;127.0.0.1:70000;b.crt", "line 3: address must be HOST:PORT"),
        (";127.0.0.1:2;b.crt", "line 3: name must be"),
    ],
)
def test_a_bad_row_of_the_peer_list_is_named(tmp_path, row, message):
    (tmp_path / "peers.csv").write_text(f"Name;Address;Certificate\na;127.0.0.1:1;a.crt\n{row}\n")
    with pytest.raises(ValueError, match=message):
        read_peers(tmp_path / "peers.csv")
