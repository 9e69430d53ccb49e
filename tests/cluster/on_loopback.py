"""Tests on a real Ray cluster. `test_ray.py` runs them, inside a network namespace."""

import fcntl
import os
import runpy
import signal
import socket
import struct
import threading
import time
import warnings
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from stanchion import Cluster, ops
from stanchion.audit import hallucination
from stanchion.common import cluster
from stanchion.common.cluster import mapped
from stanchion.serve.embeddings import Adapter
from stanchion.train import epidemic

SET_INTERFACE_FLAGS, UP = 0x8914, 1
APP = """
import os, signal, torch
from stanchion.train.epidemic import Node

def build(index, count):
    model = torch.nn.Linear(4, 2)
    inputs = torch.randn(32, 4, generator=torch.Generator().manual_seed(index))
    batches = [(inputs, (inputs[:, 0] > 0).long())]
    return Node(model, torch.optim.SGD(model.parameters(), 0.5), batches)

def with_a_death(index, count):
    node = build(index, count)
    def batches():
        yield from node.data * 3
        os.kill(os.getpid(), signal.SIGKILL)
    return Node(node.model, node.optimizer, batches()) if index == 3 else node
"""


@pytest.fixture(scope="module")
def ray_cluster():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through test_ray.py"
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    from ray import cluster_utils

    options = {"num_cpus": 2, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
    running = cluster_utils.Cluster(True, head_node_args=options | {"include_dashboard": False})
    running.add_node(**options)
    yield running
    running.shutdown()


@pytest.fixture
def address(ray_cluster):
    return ray_cluster.address


@pytest.fixture
def die_once(tmp_path):
    """Kills the first worker that calls it."""

    def die():
        with suppress(FileExistsError):
            (tmp_path / "died").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)

    yield die
    assert (tmp_path / "died").exists()


def test_detect_equals_one_process_even_if_a_worker_is_killed(
    address, stanchion, write_rows, small_model, small_tokenizer, tmp_path, die_once
):
    small_model().save_pretrained(model := tmp_path / "model")
    small_tokenizer.save_pretrained(model)
    source = write_rows([{"id": k, "question": f"Why {k}?" * (1 + k % 3)} for k in range(200)])
    command = ["detect", source, "--model", model, "--samples", 3, "--max-tokens", 4]
    command += ["--fast", "--instruction", "", "--output"]
    stanchion(*command, tmp_path / "one.jsonl")
    stanchion(*command, tmp_path / "many.jsonl", "--ray", address, "--workers", 2)

    class Mortal(hallucination.Detector):
        def _scored(self, rows):
            for row in super()._scored(rows):
                if row["id"] == 100:
                    die_once()
                yield row

    build = partial(Mortal, str(model), fast=True, samples=3, max_tokens=4, instruction="")
    hallucination.score_file_on(
        Cluster(address, workers=2), build, source, tmp_path / "killed.jsonl"
    )
    one, many, killed = (
        (tmp_path / f"{name}.jsonl").read_text() for name in ("one", "many", "killed")
    )
    assert one.count("\n") == 200
    assert one == many == killed


def test_shards_equal_one_process(address, stanchion, tmp_path):
    rng = np.random.default_rng(0)
    new = rng.normal(size=(900, 8)).astype(np.float32)
    old = new @ np.linalg.qr(rng.normal(size=(8, 8)))[0] + 0.1 * rng.normal(size=new.shape)
    for side, rows in (("new", new), ("old", old)):
        (tmp_path / side).mkdir()
        for k, part in enumerate(np.split(np.arange(900), [100, 600])):
            table = pa.table({"id": part, "embedding": list(rows[part])})
            pq.write_table(table, tmp_path / side / f"part-{k}.parquet")
    sides = "--old", tmp_path / "old", "--new", tmp_path / "new", "--residual", "none"
    for name, options in (("one", []), ("many", ["--ray", address, "--workers", 2])):
        adapter = tmp_path / f"{name}.safetensors"
        assert stanchion("embeddings", "fit", *sides, "--output", adapter, *options)[0] == 0
        applied = [adapter, tmp_path / "new", "--output", tmp_path / name, *options]
        assert stanchion("embeddings", "apply", *applied)[0] == 0
    one, many = (pq.read_table(tmp_path / name) for name in ("one", "many"))
    assert one.equals(many)
    assert many["id"].to_pylist() == list(range(900))
    expected = Adapter(residual=None).fit(new, old).transform(new)
    np.testing.assert_allclose(many["embedding"].to_pylist(), expected, atol=1e-5)


def test_launched_nodes_equal_the_simulator_and_outlive_a_death(address, stanchion, tmp_path):
    (app := tmp_path / "app.py").write_text(APP)
    command = ["epidemic", "launch", "--ray", address, "--nodes", 4, "--faulty", 1, "--rounds", 6]
    assert (
        stanchion(*command, "--seed", 0, "--app", f"{app}:build", "--output", tmp_path / "all")[0]
        == 0
    )
    nodes, functions = [], runpy.run_path(app)
    for index in range(4):
        torch.manual_seed(0)
        nodes.append(functions["build"](index, 4))
    epidemic.simulate(nodes, epidemic.plan(4, 1, 6), seed=0)
    for index, node in enumerate(nodes):
        assert torch.equal(
            load_file(tmp_path / f"all/node-{index}.safetensors")["weight"], node.model.weight
        )
    options = "--app", f"{app}:with_a_death", "--patience", 20, "--output", tmp_path / "three"
    assert "3 of 4 nodes finished" in stanchion(*command, *options)[1]


def test_a_stopped_launch_goes_on_from_its_checkpoints(address, tmp_path, capsys):
    def build(*_):
        def batches():
            yield from [(torch.ones(2, 4), torch.zeros(2).long())] * 3
            raise KeyError("label")

        model = torch.nn.Linear(4, 2)
        return epidemic.Node(model, torch.optim.SGD(model.parameters(), 0.1), batches())

    launch = partial(epidemic.launch, Cluster(address), build, epidemic.plan(2, 0, 4))
    with pytest.raises(KeyError):
        launch(checkpoints=tmp_path)
    first, _ = launch(checkpoints=tmp_path, progress=True)
    assert [result.number for result in first.rounds] == [2, 3, 4]
    assert "4/4" in capsys.readouterr().err


def test_a_node_that_raises_is_a_faulty_peer(address):
    def build(index, _):
        def batches():
            yield from [(torch.ones(2, 4), torch.zeros(2).long())] * (2 if index == 3 else 99)
            raise KeyError("label")

        model = torch.nn.Linear(4, 2)
        return epidemic.Node(model, torch.optim.SGD(model.parameters(), 0.0), batches())

    with pytest.warns(UserWarning, match="worker 3 is lost: 'label'"):
        *trained, lost = epidemic.launch(
            Cluster(address), build, epidemic.plan(4, 1, 4), patience=10
        )
    torch.manual_seed(0)
    start = torch.nn.Linear(4, 2).weight.detach()
    assert lost is None
    for each in trained:
        torch.testing.assert_close(each.weights["weight"], start)


def test_only_the_wait_for_a_place_is_limited(address, monkeypatch):
    with cluster.started(Cluster(address, cpus=2), lambda: None) as holding:
        assert holding.each(lambda *_: ops.get_num_threads(), losses=0) == [2, 2]
        monkeypatch.setattr(cluster, "_WAITING_SECONDS", 1)
        assert [*holding.map(lambda _, seconds: time.sleep(seconds), [3])] == [None]
        with pytest.raises(TimeoutError, match="is the cluster full"):
            list(mapped(Cluster(address), print, None, [1]))
        with pytest.raises(TimeoutError, match="is the cluster full"):
            epidemic.launch(Cluster(address), print, epidemic.plan(3, 0, 1))


def test_errors_and_warnings_come_back(address):
    def work(state, item):
        warnings.warn(f"{state} {item}", stacklevel=1)
        return 1 / item

    with (
        pytest.warns(UserWarning, match="item 0"),
        pytest.raises(ZeroDivisionError, match="in work"),
    ):
        list(mapped(Cluster(address), work, "item", [0]))
    with pytest.raises(ValueError, match="address must be"):
        Cluster("local")
    with pytest.raises(ValueError, match="room for 2 workers"):
        list(mapped(Cluster(address, cpus=2, workers=3), work, "", [1]))
    with pytest.raises(OSError, match="keep dying"):
        list(mapped(Cluster(address, workers=1), lambda *_: os._exit(1), None, [1]))


def test_idle_workers_of_a_lost_machine_do_not_count_against_an_item(ray_cluster, tmp_path):
    doomed = ray_cluster.add_node(
        num_cpus=4, object_store_memory=10**8, node_ip_address="127.0.0.1"
    )
    doomed_id = doomed.node_id

    def work(_, item):
        import ray

        (tmp_path / f"{item}.begun").touch()
        while len([*tmp_path.glob("*.begun")]) < 8:  # so that each worker has one
            time.sleep(0.05)
        if ray.get_runtime_context().get_node_id() == doomed_id:
            with suppress(FileExistsError):
                (tmp_path / "slow").touch(exist_ok=False)
                time.sleep(600)
            time.sleep(1)  # the last to fall idle are the first to be asked
        return item

    def lose():
        while not (tmp_path / "slow").exists():
            time.sleep(0.05)
        time.sleep(3)
        ray_cluster.remove_node(doomed, allow_graceful=False)

    (thread := threading.Thread(target=lose, daemon=True)).start()
    assert list(mapped(Cluster(ray_cluster.address), work, None, range(8))) == list(range(8))
    thread.join()


def test_a_machine_is_lost(ray_cluster):
    def work(_, item):
        import ray

        time.sleep(0.3)
        return item, ray.get_runtime_context().get_node_id()

    found, (doomed,) = [], ray_cluster.worker_nodes
    for item, machine in mapped(Cluster(ray_cluster.address), work, None, range(60)):
        found.append(item)
        if machine == doomed.node_id and ray_cluster.worker_nodes:
            ray_cluster.remove_node(doomed, allow_graceful=False)
    assert (found, ray_cluster.worker_nodes) == (list(range(60)), set())
