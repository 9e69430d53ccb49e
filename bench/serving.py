"""The simulator against plain Python, and the delays that the scheduler and its gateway add."""

import http.client
import json
import subprocess
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from bench import measure
from bench.contest import Contest, Result, hold
from bench.plain_simulator import Server
from stanchion.serve.scheduling import Hardware, Scheduler, Trace, capacity, simulate

PACKAGES = ("numpy", "aiohttp")
HISTORY = 10_000
HARDWARE = Hardware.load("rtxpro6000-llama3.1-8b")


def run(options: Namespace) -> Iterator[Result]:
    for policy in ("fcfs", "sagesched"):
        yield hold(partial(simulation, policy, options.trace), also_on_one_thread=False)
    yield hold(_million, also_on_one_thread=False)
    yield from _prediction()
    yield _gateway()


def _delay(job: str, seconds: Any) -> Result:
    size = f"a history of {HISTORY:,}"
    return Result(
        job=job, size=size, unit="a request", seconds=measure.quartiles({"ours": seconds})
    )


def make_trace(count: int) -> Trace:
    """At 80% load, with sizes like those of chat."""
    rng = np.random.default_rng(0)
    inputs, outputs = np.ceil(rng.lognormal([[6.7], [5.0]], 0.8, (2, count))).astype(np.int64)
    trace = Trace(rng.exponential(size=count).cumsum(), inputs, outputs)
    return trace.at_rate(0.8 * capacity(trace, HARDWARE))


def simulation(policy: Any, path: Path | None, count: int = 10_000) -> Contest:
    trace = Trace.read(path) if path else make_trace(count)

    def plain(_: None) -> list[float]:
        scheduler = Scheduler() if policy == "sagesched" else None
        return Server(HARDWARE, scheduler, swaps=policy == "sagesched").run(trace)

    return Contest(
        job=f"Simulate {policy}",
        size=f"{len(trace):,} requests",
        make_input=lambda _: None,
        ours=lambda _: simulate(trace, HARDWARE, policy=policy).ttlt,
        peers={"Python": plain},
        rounds=3,
        errors=lambda found: {"ours": abs(found["ours"][0] / found["Python"][0] - 1).max()},
        targets={"Python": 20},
    )


def _million() -> Contest:
    trace = make_trace(10**6)
    return Contest(
        job="Simulate sagesched",
        size=f"{len(trace):,} requests",
        make_input=lambda _: trace,
        ours=lambda trace: simulate(trace, HARDWARE),
        rounds=1,
    )


def make_prompts(count: int) -> list[str]:
    rng = np.random.default_rng(0)
    return [" ".join(f"word{k}" for k in rng.zipf(1.3, 200)) for _ in range(count)]


def _prediction() -> Iterator[Result]:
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
    yield _delay("Predict a length", alone[HISTORY:])
    yield _delay("Predict, rank and learn", whole)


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


def _gateway() -> Result:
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
    return _delay("The gateway's delay", seconds[HISTORY:, 0] - seconds[HISTORY:, 1])


def _ask(client: http.client.HTTPConnection, prompt: str) -> float:
    body = json.dumps({"messages": [{"role": "user", "content": prompt}]}).encode()
    started = time.perf_counter()
    client.request("POST", "/v1/chat/completions", body)
    reply = client.getresponse()
    if reply.read() and reply.status != 200:
        raise RuntimeError(f"the request failed with {reply.status}")
    return time.perf_counter() - started
