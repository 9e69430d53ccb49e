"""The Gittins kernel against NumPy, the simulator against plain Python, and the policy's delays."""

import http.client
import json
import subprocess
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from bench import measure
from bench.plain_simulator import Server
from stanchion import ops
from stanchion.serve.scheduling import Hardware, Scheduler, Trace, capacity, simulate

PACKAGES = ("numpy", "aiohttp")
REQUESTS, SAMPLES, AGES, HISTORY = 5000, 128, 16, 10_000
HARDWARE = Hardware.load("rtxpro6000-llama3.1-8b")


def run(options: Namespace) -> Iterator[dict[str, Any]]:
    yield from _kernel()
    trace = Trace.read(options.trace) if options.trace else make_trace(10_000)
    for policy in ("fcfs", "sagesched"):
        yield _simulator(trace, policy)
    yield _million()
    yield from _prediction()
    yield _gateway()


def _row(job: str, ours: Any, peer: Any = None, **more: Any) -> dict[str, Any]:
    ratio = "" if peer is None else float(np.median(peer / ours))
    peer_ms = "" if peer is None else float(np.median(peer) * 1e3)
    times = {"ms": float(np.median(ours) * 1e3), "peer_ms": peer_ms, "speed-up": ratio}
    return {"job": job, **times, "times_the_floor": "", "error": "", "peak_MB": ""} | more


def numpy_indices(costs: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """The definition with prefix sums, one age at a time so that it stays in the cache."""
    costs, count = np.sort(costs), costs.shape[1]
    finished = np.arange(1.0, count + 1)
    work = costs.cumsum(1) + costs * (count - finished)
    indices = np.empty_like(ages)
    for k, age in enumerate(ages.T[:, :, None]):
        is_left = costs > age
        done = count - is_left.sum(1, keepdims=True)
        spent = np.minimum(costs, age).sum(1, keepdims=True)
        with np.errstate(divide="ignore", invalid="ignore"):
            least = ((work - spent) / (finished - done)).min(1, where=is_left, initial=np.inf)
        indices[:, k] = np.where(is_left[:, -1], least, age[:, 0])
    return indices


def make_costs(seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    inputs = rng.integers(10, 4000, (REQUESTS, 1))
    lengths = np.ceil(rng.lognormal(5.5, 1, (REQUESTS, SAMPLES)))
    return ops.service_cost(inputs, lengths), ops.service_cost(inputs, 200 * np.arange(AGES))


def prepare_indices() -> Callable[[], Any]:
    costs, ages = make_costs(0)
    return lambda: ops.gittins_index(costs, ages)


def _kernel() -> Iterator[dict[str, Any]]:
    contenders: dict[str, Callable[[Any], Any]] = {
        "ours": lambda data: ops.gittins_index(*data),
        "numpy": lambda data: numpy_indices(*data),
        "floor": lambda data: data[0].max(),  # reading the samples once
    }
    peak = measure.peak_megabytes(prepare_indices)
    for count in sorted({1, ops.get_num_threads()}):
        with measure.threads(count):
            seconds, results = measure.race(contenders, make_costs, 15)
        yield _row(
            f"index, {count} threads",
            seconds["ours"],
            seconds["numpy"],
            times_the_floor=float(np.median(seconds["ours"] / seconds["floor"])),
            error=float(np.abs(np.divide(results["ours"], results["numpy"]) - 1).max()),
            peak_MB=peak,
            quartiles_of_seconds=measure.quartiles(seconds),
        )


def make_trace(count: int) -> Trace:
    """At 80% load, with sizes like those of chat."""
    rng = np.random.default_rng(0)
    inputs, outputs = np.ceil(rng.lognormal([[6.7], [5.0]], 0.8, (2, count))).astype(np.int64)
    trace = Trace(rng.exponential(size=count).cumsum(), inputs, outputs)
    return trace.at_rate(0.8 * capacity(trace, HARDWARE))


def _simulator(trace: Trace, policy: Any) -> dict[str, Any]:
    def plain(_: None) -> list[float]:
        scheduler = Scheduler() if policy == "sagesched" else None
        return Server(HARDWARE, scheduler, swaps=policy == "sagesched").run(trace)

    contenders = {"ours": lambda _: simulate(trace, HARDWARE, policy=policy).ttlt, "plain": plain}
    seconds, results = measure.race(contenders, lambda _: None, 3)
    error = float(np.abs(results["ours"][0] / results["plain"][0] - 1).max())
    return _row(f"simulate {len(trace):,}, {policy}", *seconds.values(), error=error)


def prepare_million() -> Callable[[], Any]:
    return lambda: simulate(make_trace(10**6), HARDWARE)


def _million() -> dict[str, Any]:
    trace = make_trace(10**6)
    seconds, _ = measure.race({"ours": lambda t: simulate(t, HARDWARE)}, lambda _: trace, 1)
    peak = measure.peak_megabytes(prepare_million)
    return _row("simulate 1,000,000, sagesched", seconds["ours"], peak_MB=peak)


def make_prompts(count: int) -> list[str]:
    rng = np.random.default_rng(0)
    return [" ".join(f"word{k}" for k in rng.zipf(1.3, 200)) for _ in range(count)]


def _prediction() -> Iterator[dict[str, Any]]:
    scheduler, whole, alone = Scheduler(), [], []
    for number, prompt in enumerate(make_prompts(HISTORY + 1000)):
        started = time.perf_counter()
        scheduler.predictor.predict(prompt)
        alone.append(time.perf_counter() - started)
        scheduler.predictor.learn(prompt, 1 + number % 997)
    for number, prompt in enumerate(make_prompts(1000)):
        started = time.perf_counter()
        scheduler.add(number, 200, prompt=f"{number} {prompt}")
        scheduler.finish(number, 1 + number % 997)
        whole.append(time.perf_counter() - started)
    yield _row("embed, search and predict", alone[HISTORY:])
    yield _row("the same, rank and learn", whole)


class _Instant(BaseHTTPRequestHandler):
    """Answers at once, so that a model's own time does not hide the gateway's."""

    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_POST(self) -> None:
        length = len(self.rfile.read(int(self.headers["Content-Length"]))) % 997 + 1
        reply = {"choices": [{"finish_reason": "stop"}], "usage": {"completion_tokens": length}}
        self.send_response(200)
        self.send_header("Content-Length", str(len(body := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


def _gateway() -> dict[str, Any]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Instant) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        upstream = f"http://127.0.0.1:{server.server_port}"
        command = [sys.executable, "-m", "stanchion.cli", "schedule", "gateway", "--port", "0"]
        with subprocess.Popen(
            [*command, "--upstream", upstream], stderr=subprocess.PIPE
        ) as process:
            try:
                assert process.stderr is not None
                urls = [process.stderr.readline().split()[-1].decode(), upstream]
                clients = [http.client.HTTPConnection(urlsplit(url).netloc) for url in urls]
                prompts = make_prompts(HISTORY + 1000)
                seconds = np.array([[_ask(client, p) for client in clients] for p in prompts])
            finally:
                process.terminate()
                server.shutdown()
    return _row("added by the gateway", seconds[HISTORY:, 0] - seconds[HISTORY:, 1])


def _ask(client: http.client.HTTPConnection, prompt: str) -> float:
    body = json.dumps({"messages": [{"role": "user", "content": prompt}]}).encode()
    started = time.perf_counter()
    client.request("POST", "/v1/chat/completions", body)
    reply = client.getresponse()
    if reply.read() and reply.status != 200:
        raise RuntimeError(f"the request failed with {reply.status}")
    return time.perf_counter() - started
