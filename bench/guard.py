"""The delay that the fast guard adds, and its proxy under many streams."""

import asyncio
import json
import sys
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import numpy as np
import psutil
from aiohttp import web

from bench import measure
from bench.checker import EXAMPLES, Rows, drawn
from bench.contest import Result
from stanchion.audit.hallucination import Guard
from stanchion.common.events import DONE, data_of, event_of

PACKAGES = ("aiohttp",)
STREAMS, WAVES = 200, 10


def run(options: Namespace) -> Iterator[Result]:
    path = (options.answers or [EXAMPLES / "grounded.jsonl"])[0]
    rows, size = drawn(path, 300)[0](0), path.name.split(".")[0]
    guard, seconds = Guard(fast=True), []
    for row in rows:
        started = time.perf_counter()
        guard.check(_messages(row), row["response"])
        seconds.append(time.perf_counter() - started)
    yield _timed("Guard, fast", size, seconds)
    yield from asyncio.run(_through_the_proxy(rows, size))


def _timed(job: str, size: str, seconds: Any, **others: Any) -> Result:
    found = measure.quartiles({"ours": np.array(seconds)})
    return Result(job=job, size=size, unit="an answer", seconds=found, **others)


def _messages(row: dict[str, Any]) -> list[dict[str, str]]:
    turns = {"system": str(row["context"]), "user": row["question"]}
    return [{"role": role, "content": text} for role, text in turns.items()]


async def _repeat(request: web.Request) -> web.StreamResponse:
    """Says at once what it is told to, so that a model's time does not hide the proxy's."""
    body = await request.json()
    if not body["stream"]:
        return web.json_response({"choices": [{"message": {"content": body["user"]}}]})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for start in range(0, len(body["user"]), 5):
        delta = {"content": body["user"][start : start + 5]}
        await response.write(event_of({"choices": [{"index": 0, "delta": delta}]}))
        await asyncio.sleep(0.01)
    await response.write(event_of(DONE))
    return response


@asynccontextmanager
async def _servers() -> AsyncIterator[tuple[str, str, psutil.Process]]:
    application = web.Application()
    application.router.add_post("/v1/chat/completions", _repeat)
    await (runner := web.AppRunner(application)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=STREAMS).start()
    upstream = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    command = ["-m", "stanchion.cli", "guard", "--fast", "--samples", "0", "--port", "0"]
    process = await asyncio.create_subprocess_exec(
        sys.executable, *command, "--upstream", upstream, stderr=asyncio.subprocess.PIPE
    )
    try:
        assert process.stderr is not None
        url = (await process.stderr.readline()).split()[-1].decode()
        yield upstream, url, psutil.Process(process.pid)
    finally:
        process.terminate()
        await process.wait()
        await runner.cleanup()


async def _through_the_proxy(rows: Rows, size: str) -> list[Result]:
    connector = aiohttp.TCPConnector(limit=0)
    async with _servers() as servers, aiohttp.ClientSession(connector=connector) as session:
        upstream, proxy, process = servers

        async def ask(url: str, row: dict[str, Any], stream: bool) -> tuple[float, bytes]:
            body = {"messages": _messages(row), "user": row["response"], "stream": stream}
            started = time.perf_counter()
            async with session.post(f"{url}/chat/completions", json=body) as reply:
                content = await reply.read()
            return time.perf_counter() - started, content

        delays = [
            (await ask(proxy, r, False))[0] - (await ask(upstream, r, False))[0] for r in rows
        ]
        wave, waves, memory, lost = (rows * STREAMS)[:STREAMS], [], [], 0
        for _ in range(WAVES):
            started = time.perf_counter()
            replies = await asyncio.gather(*(ask(proxy, row, True) for row in wave))
            waves.append((time.perf_counter() - started) / STREAMS)
            lost += sum(not _is_whole(c, row) for (_, c), row in zip(replies, wave, strict=True))
            memory.append(process.memory_info().rss / 2**20)
    return [
        _timed("The guard's proxy: delay", size, delays),
        _timed(
            f"The guard's proxy: {STREAMS} streams",
            size,
            waves,
            errors={"ours": lost / (STREAMS * WAVES)},
            peak_megabytes=max(memory) - memory[0],
        ),
    ]


def _is_whole(content: bytes, row: dict[str, Any]) -> bool:
    *events, end = filter(None, map(data_of, content.split(b"\n\n")))
    chunks = [*map(json.loads, events)]
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    return end == DONE and text == row["response"] and "stanchion" in chunks[-1]
